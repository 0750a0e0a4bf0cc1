"""The XLA path of the bag and its gradients."""

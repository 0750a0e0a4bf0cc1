"""What the kernels of one device share."""

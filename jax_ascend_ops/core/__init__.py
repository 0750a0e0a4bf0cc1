"""What every operator shares: its record, the choice of implementation, devices and errors."""

"""Object stores and web servers: their clients, their faults, and downloading ahead of a scan."""

"""Models that fill a device, or do not fit one."""

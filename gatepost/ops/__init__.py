"""Operating Gatepost: the doctor, the system service, backups, the benchmark and the demo."""

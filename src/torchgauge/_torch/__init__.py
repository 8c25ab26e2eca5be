"""Every private torch API that torchgauge uses, each behind a function named for the need."""

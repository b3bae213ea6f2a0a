"""Makes unmodified programs call the drop-ins. Importing it imports no PyTorch."""

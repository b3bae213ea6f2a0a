"""Makes unmodified programs call the drop-ins. Importing it imports no PyTorch."""

# The devices that Rapt has back ends for.
DEVICES = ("cpu",)

"""`hanet optimise`: the fastest plan on this device that meets a bundle's criteria."""

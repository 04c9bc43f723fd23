"""Pictures in: reading, preparing and measuring them."""

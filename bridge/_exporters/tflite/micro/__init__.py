"""TFLite Micro reads the same files as LiteRT, with fewer ops and types, and with no size that changes."""

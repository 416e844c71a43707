"""All that a converted module needs in order to run."""

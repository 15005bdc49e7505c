"""`farm report`: what a store knows, as one HTML file that needs no network."""

"""`farm sweep`: many specs on all devices under one time budget, with nobody there to restart anything."""

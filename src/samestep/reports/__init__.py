"""What run folders say once they are written: tables and curves. None of it needs torch."""

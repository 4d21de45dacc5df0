"""What crosses a seam between layers. Imports only the standard library."""

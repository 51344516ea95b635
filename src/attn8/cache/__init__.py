"""Keys and values kept in few bits between calls."""

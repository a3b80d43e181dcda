"""The global prefix index: owners publish to a feed, and readers follow it into a local mirror."""

"""The Serve deployment that clients talk to.

To add an HTTP route, add a line to one of the two methods named `add_to`:

- `ModelRoutes.add_to` in routes.py, for a route that any client may call. One that vLLM answers needs only its path
  in `_RELAYED_PATHS`.
- `CacheRoutes.add_to` in admin/routes.py, for a route that needs admin rights.

A request passes through routes.py, rendering.py, backend.py and relay_response.py, in that order.
"""

"""The Serve deployment that clients talk to.

To add an HTTP route, add a line to one of the two methods named `add_to`:

- `ModelRoutes.add_to` in routes.py, for a route that any client may call. A POST route that vLLM answers, and that has
  no parameter in its path or query, needs only its path in `_ENGINE_PATHS`, or in `_RELAYED_PATHS` if it uses no
  engine. For cache-aware routing, also name it in engine/render/renderer.py and engine/patches/token_ids.py.
- `CacheRoutes.add_to` in admin/routes.py, for a /cache route. Use `_add_admin_route`, which checks admin rights.

A request passes through routes.py, rendering.py, backend.py and relay_response.py, in that order. One to
/v1/responses also passes through response_draft.py, before it is rendered and after it is answered.
"""

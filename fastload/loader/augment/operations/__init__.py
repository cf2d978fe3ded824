"""The built-in operations. Each draws its random choices into the plan, and the renderers carry them out."""

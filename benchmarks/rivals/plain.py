"""The ordinary routes, on FastAPI alone."""

from ..routes import router, uploads
from .common import create_app

app = create_app()
app.include_router(router)
app.include_router(uploads)

"""In a FastAPI app: `uvicorn on_fastapi:app`.

The app's own dependencies don't guard /mcp. Give the transport `auth=` for that.
"""

from fastapi import FastAPI
from shop import server

from simple_mcp import HttpTransport

mcp = HttpTransport(server)
# With this the exit waits for the server's cleanup. A lifespan of your own can enter it instead.
app = FastAPI(lifespan=mcp.lifespan)
# The route serves /mcp and the mount serves /mcp/, so that neither redirects.
app.add_route("/mcp", mcp)
app.mount("/mcp", mcp)


@app.get("/health")
def health() -> str:
    return "ok"

"""On AWS Lambda, through Mangum: the function's handler is `on_lambda.handler`.

Mangum gathers each reply whole, so nothing streams and nothing can listen.
"""

from mangum import Mangum
from shop import server

from simple_mcp import HttpTransport

# With "off", the server's lifespan is entered at the first call and serves the later ones too.
handler = Mangum(HttpTransport(server, listen=False), lifespan="off")

"""simple-mcp, at its defaults unless the setup says otherwise."""

from pathlib import Path

from simple_mcp import Blob, Context, Depends, Image, Limits, SimpleMCP

from . import bodies


async def image(path: str) -> Image:
    """Send a file as an image."""
    return Image(Path(path))


async def steps(count: int, ctx: Context) -> str:
    """Report progress."""
    for step in range(count):
        await ctx.report_progress(step + 1, count)
    return "done"


async def confirm(text: str, ctx: Context) -> str:
    """Ask the user."""
    return (await ctx.elicit(text, key="confirm")).action


async def count_rows(rows):
    return str(len(rows))


async def scope(ctx: Context):
    yield


async def scoped_echo(text: str, opened: None = Depends(scope)) -> str:
    """Echo the text, inside a scope."""
    return text


TOOLS = {"image": image, "steps": steps, "confirm": confirm, "scoped_echo": scoped_echo}


def define(server, name, setup):
    match name:
        case "note":
            for number in range(setup.get("resources", 1)):
                server.resource(f"bench://notes/{number}")(bodies.note)
        case "page":
            server.resource("bench://pages/{name}")(bodies.page)
        case "file":
            server.resource("bench://file", name="file")(lambda: Blob(Path(setup["file"])))
        case "review":
            server.prompt(bodies.review)
        case "count_rows":
            server.tool(count_rows, input_schema=setup["schema"])
        case "models" | "model_table":
            from . import models

            server.tool(getattr(models, name))
        case _:
            server.tool(TOOLS.get(name) or getattr(bodies, name))


def build(setup):
    server = SimpleMCP(
        "bench",
        middleware=[bodies.pass_on] * setup.get("middleware", 0) + [scope] * setup.get("scopes", 0),
        bus=setup.get("bus"),
        limits=Limits(**setup.get("limits", {})),
    )
    guard = {"scopes": ["read"], "when": lambda ctx: ctx.user} if setup.get("guarded") else {}
    if setup.get("when"):
        guard = {"when": lambda ctx: ctx.user is None}
    modules = [SimpleMCP() for _ in range(setup.get("modules", 0))]
    for number, name in enumerate(bodies.filler_names(setup)):
        owner = modules[number % len(modules)] if modules else server
        owner.tool(bodies.new_filler(), name=name, **guard)
    for module in modules:
        server.mount(module)
    innermost = server
    for _ in range(setup.get("depth", 0)):
        outer, innermost = innermost, SimpleMCP()
        outer.mount(innermost, prefix="in")
    for name in setup.get("define", ()):
        define(innermost, name, setup)
    return server


server = build(bodies.SETUP)

if __name__ != "__main__":
    from simple_mcp import HttpTransport

    app = HttpTransport(server)
elif "port" in bodies.SETUP:
    from simple_mcp import BearerAuth

    auth = BearerAuth.jwt(**bodies.SETUP["jwt"]) if "jwt" in bodies.SETUP else None
    server.run("http", port=bodies.SETUP["port"], auth=auth)
else:
    server.run()

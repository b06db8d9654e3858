// Drives the workbench with the official TypeScript client, and prints what it saw as JSON.
// Arguments: the era's version, a file to download, and then a URL or a command.
import { createHash } from "node:crypto";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [version, path, target, ...args] = process.argv.slice(2);
const transport = args.length
  ? new StdioClientTransport({ command: target, args })
  : new StreamableHTTPClientTransport(new URL(target));
const mode = version >= "2026" ? "auto" : "legacy";
const client = new Client({ name: "tests", version: "1" }, { versionNegotiation: { mode } });
const errors = [];
client.onerror = (error) => errors.push(error.message);
await client.connect(transport);

const call = (name, values, options) => client.callTool({ name, arguments: values }, options);
const digest = (data) => createHash("sha256").update(data).digest("hex");
const seen = { version: client.getNegotiatedProtocolVersion() };

seen.tools = (await client.listTools()).tools.map((tool) => tool.name);
seen.sum = (await call("add", { a: 2, b: 3 })).structuredContent;
// The call waits for its progress to be heard: this client drops what arrives with the reply.
const onprogress = (progress) => {
  seen.progress ??= progress;
  call("mark", { name: path });
};
await call("talk", { gate: path }, { onprogress });
seen.export = digest((await call("export", { count: 40000 })).content[0].text);
const { blob } = (await call("download", { path })).content[0].resource;
seen.download = digest(Buffer.from(blob, "base64"));
seen.failure = (await call("fail", { how: "tool" })).isError;
seen.errorsBefore = [...errors];

// An id that is no id draws an error reply that has none.
await transport.send({ jsonrpc: "2.0", id: 1.5, method: "tools/list" }).catch(() => {});
seen.after = (await call("echo", {})).content[0].text;
seen.refusal = errors.join("\n");

await client.close();
console.log(JSON.stringify(seen));

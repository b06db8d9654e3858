// The official TypeScript client against the example cluster: `cluster_client.ts URL VERSION`.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, version] = process.argv.slice(2);
const modern = version === "2026-07-28";
const uri = "clock://now";
const client = new Client(
  { name: "tests", version: "1" },
  {
    capabilities: { elicitation: { form: {} } },
    versionNegotiation: { mode: modern ? { pin: version } : "legacy" },
  },
);

const asked: string[] = [];
client.setRequestHandler("elicitation/create", async ({ params }) => {
  asked.push(params.message);
  return { action: "accept", content: { value: asked.length === 1 ? "Oslo" : 2 } };
});
let updated: string | undefined;
client.setNotificationHandler("notifications/resources/updated", ({ params }) => {
  updated = params.uri;
});
await client.connect(new StreamableHTTPClientTransport(new URL(url)));

const progress: number[] = [];
await client.callTool(
  { name: "count", arguments: { pause: 0.01 } },
  { onprogress: (step) => progress.push(step.progress) },
);
const booked = (await client.callTool({ name: "book" })).content[0].text;

await (modern ? client.listen({ resourceSubscriptions: [uri] }) : client.subscribeResource({ uri }));
// The client doesn't say when its GET stream is open.
while (!updated) await client.callTool({ name: "tick" });

const agreed = client.getNegotiatedProtocolVersion();
console.log(JSON.stringify({ version: agreed, progress, asked, booked, updated }));
await client.close();

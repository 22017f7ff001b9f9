// Posts a body with Node's own HTTP/1.1 and HTTP/2 clients, and prints each answer.
import { once } from "node:events";
import http from "node:http";
import http2 from "node:http2";
import https from "node:https";
import { text } from "node:stream/consumers";
import tls from "node:tls";

const url = new URL(process.argv[2]);
const headers = { authorization: `Bearer ${process.env.API_TOKEN}` };
const body = "a".repeat(1_000_000);

async function tunnel(protocol) {
  const asking = http.request(process.env.HTTPS_PROXY, { method: "CONNECT", path: url.host });
  const [, socket] = await once(asking.end(), "connect");
  return tls.connect({ socket, servername: url.hostname, ALPNProtocols: [protocol] });
}

const first = await tunnel("http/1.1");
const request = https.request(url, { method: "POST", headers, createConnection: () => first });
const [answer] = await once(request.end(body), "response");
console.log(await text(answer));

const second = await tunnel("h2");
const session = http2.connect(url, { createConnection: () => second });
const stream = session.request({ ":method": "POST", ":path": url.pathname, ...headers });
console.log(await text(stream.end(body)));
session.close();

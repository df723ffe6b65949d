// Runs in the guest, once, since Node is slow to start there. It is the CSI driver, stands in for kubelet,
// and calls the library. Each request is `POST /NAME` with the arguments as a JSON array.
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";
import { Client, credentials, status } from "@grpc/grpc-js";
import { Driver } from "../../csi/driver.ts";
import { asIs, decode, encode, type Message, type MethodName, methods } from "../../csi/protocol.ts";

const library = createRequire("/volready/")("./dist/index.cjs");

const calls: Record<string, (...args: Message[]) => Promise<unknown>> = {
  library: async (name: string, ...args: unknown[]) => library[name](...args),
  csi(socket: string, name: MethodName, request: Message) {
    const method = methods[name];
    const client = new Client(`unix:${socket}`, credentials.createInsecure());
    return new Promise((resolve) => {
      client.makeUnaryRequest(method.path, asIs, asIs, encode(method.request, request), (error, bytes) => {
        client.close();
        const message = bytes && decode(method.response, bytes);
        resolve({ code: status[error?.code ?? status.OK], details: error?.details, message });
      });
    });
  },
};

void new Driver().listen("/run/driver.sock").then(() =>
  createServer(async (request, response) => {
    const args = (await json(request)) as unknown[];
    const answer = await calls[request.url?.slice(1) ?? ""]?.(...args).catch(({ code, message }) => ({
      error: { code, message },
    }));
    response.end(JSON.stringify(answer));
  }).listen("/run/agent.sock"),
);

// Stands in for the HTTP/2 framing in src/adapters/csi/relay.ts. A call arrives as wiring.ts makes it.
import { askDriver } from "./upstream.ts";

export function finish({ reply }, { status: { code, details }, response }): number {
  reply({ code, details, response });
  return code;
}

export const relay = async (incoming, socket: string) =>
  finish(incoming, await askDriver(socket, incoming.call));
export const intercept = async (incoming, interceptor) => finish(incoming, await interceptor(incoming.call));

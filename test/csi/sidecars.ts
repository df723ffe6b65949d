// A driver's sidecars, as far as they depend on its socket. Each waits without end for a socket that refuses it.
// Once connected, it exits if its first call fails.
import { setTimeout as sleep } from "node:timers/promises";
import { Client, connectivityState, credentials, status } from "@grpc/grpc-js";
import { Driver } from "./driver.ts";
import { asIs, methods } from "./protocol.ts";

/** Resolves with whether the server said hello. A server that takes the connection gets as long as it needs. */
function connects(client: Client): Promise<boolean> {
  const channel = client.getChannel();
  return new Promise((resolve) => {
    const look = (): void => {
      const state = channel.getConnectivityState(true);
      if (state === connectivityState.READY) resolve(true);
      else if (state === connectivityState.TRANSIENT_FAILURE) resolve(false);
      else channel.watchConnectivityState(state, Number.POSITIVE_INFINITY, look);
    };
    look();
  });
}

export class Sidecar {
  /** How many dials have failed. */
  refusals = 0;
  /** Resolves once its first call has succeeded. A rejection is its exit. */
  readonly started: Promise<void>;

  constructor(endpoint: string, pauseMs = 50) {
    this.started = this.#start(endpoint, pauseMs);
  }

  async #start(endpoint: string, pauseMs: number): Promise<void> {
    for (; ; await sleep(pauseMs)) {
      const client = new Client(`unix:${endpoint}`, credentials.createInsecure(), {
        "grpc.use_local_subchannel_pool": 1,
      });
      try {
        if (await connects(client)) return await firstCall(client);
        this.refusals++;
      } finally {
        client.close();
      }
    }
  }
}

function firstCall(client: Client): Promise<void> {
  return new Promise((resolve, reject) => {
    client.makeUnaryRequest(methods.info.path, asIs, asIs, Buffer.alloc(0), (error) =>
      error
        ? reject(new Error(`the sidecar exits, since its first call ended with ${status[error.code]}`))
        : resolve(),
    );
  });
}

/** node-driver-registrar, which makes its socket in kubelet's registry only once the driver has answered. */
export async function startRegistrar(name: string, endpoint: string, socket: string): Promise<Driver> {
  await new Sidecar(endpoint).started;
  const registrar = new Driver();
  registrar.handlers.pluginInfo = () => ({ type: "CSIPlugin", name, endpoint, versions: ["1.0.0"] });
  registrar.handlers.registered = () => ({});
  return registrar.listen(socket);
}

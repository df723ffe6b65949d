import type { ProxyConfig, ProxyEntry } from "../../../platform/config/csi.ts";
import type { Cause } from "../../../platform/schema/daemon.ts";
import { status } from "../grpc.ts";
import { nodeMethods } from "../messages.ts";
import type { CsiProxy } from "../proxy.ts";
import { askEmpty } from "../upstream.ts";

/** Gets kubelet's calls for one entry of `csi` to its proxy. */
export interface Front {
  /** Undefined once a reload has removed the entry, or the daemon is stopping. */
  readonly entry: ProxyEntry | undefined;
  /** Only a proxy with `driver` has these two. */
  readonly isRegistered?: boolean;
  readonly isAttached?: boolean;
  /** Whether kubelet may call it now. */
  readonly isReachable: boolean;
  readonly isIdle: boolean;
  /** Whether volready sets the groups of this driver's pods. Undefined where it is not meant to. */
  readonly isServing: boolean | undefined;
  /** Those that clients keep open between calls. */
  readonly lastingConnections: number;
  configure(entry: ProxyEntry | undefined): void;
  /** One step towards what is configured. Never rejects. */
  reconcile(): Promise<void>;
  causes(): Promise<Cause[]>;
  /** Cuts the calls that are left. */
  end(): Promise<void>;
}

export type ProxyFactory = (config: ProxyConfig) => CsiProxy;

/** Short enough for a readiness probe. */
export const probeMs = 3000;

/** Why a call to `socket` gets no capabilities, if it does not. The driver's own text may hold secrets. */
export async function silenceAt(socket: string): Promise<string | undefined> {
  const { code } = (await askEmpty(socket, nodeMethods.capabilities, probeMs)).status;
  if (code === status.OK || code === status.UNIMPLEMENTED) return undefined;
  return `NodeGetCapabilities ends with ${status[code]}`;
}

export async function driverCauses(socket: string, driver?: string): Promise<Cause[]> {
  const message = await silenceAt(socket);
  return message ? [{ cause: "silent-driver", socket, driver, message }] : [];
}

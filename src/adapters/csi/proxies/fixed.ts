import type { Logger } from "pino";
import { hasSockets, type ProxyConfig, type ProxyEntry } from "../../../platform/config/csi.ts";
import { type KeptSocket, keepListening } from "../../../platform/host/kept-socket.ts";
import { ownerOnly, SocketFile } from "../../../platform/host/socket.ts";
import type { Cause } from "../../../platform/schema/daemon.ts";
import { isRefusal, Refusal } from "../../../platform/util/errors.ts";
import type { CsiProxy } from "../proxy.ts";
import { AnyMethodServer } from "../server.ts";
import { driverCauses, type Front } from "./front.ts";

function suspectSwap(error: unknown): never {
  if (!isRefusal(error, "conflict")) throw error;
  const remedy = "if that is the driver, listen and upstream are swapped: listen is volready's own socket";
  throw new Refusal(error.code, error.problem, { ...error.fields, remedy });
}

/** A proxy with `listen` and `upstream`. kubelet knows no other way to the driver, so none is handed back. */
export class FixedFront implements Front {
  entry: ProxyConfig | undefined;
  readonly #proxy: CsiProxy;
  readonly #file: SocketFile;
  readonly #log: Logger;
  #server: AnyMethodServer | undefined;
  #kept: KeptSocket | undefined;

  constructor(listen: string, proxy: CsiProxy, log: Logger) {
    this.#proxy = proxy;
    this.#file = new SocketFile(listen);
    this.#log = log;
  }

  get isReachable(): boolean {
    return this.#kept !== undefined;
  }

  get isIdle(): boolean {
    return this.#proxy.isIdle;
  }

  get isServing(): boolean | undefined {
    return this.entry?.passthrough === false ? this.#file.isInPlace && this.#proxy.isServing : undefined;
  }

  get lastingConnections(): number {
    return this.#server?.lastingConnections ?? 0;
  }

  /** Throws a `Refusal` if the socket cannot be had. */
  async open(): Promise<void> {
    this.#server ??= new AnyMethodServer(this.#proxy.handlerAt());
    this.#kept ??= await keepListening(this.#file, this.#server.listener, ownerOnly, this.#log).catch(
      suspectSwap,
    );
    this.#proxy.startWalks();
  }

  configure(entry: ProxyEntry | undefined): void {
    const isNew = !this.entry;
    this.entry = entry && hasSockets(entry) ? entry : undefined;
    if (!this.entry) {
      this.#close();
      return;
    }
    this.#proxy.configure(this.entry);
    const { listen, upstream, passthrough } = this.entry;
    if (isNew) this.#log.info({ listen, upstream, passthrough }, "CSI proxy listening");
  }

  async reconcile(): Promise<void> {
    if (this.entry) this.#proxy.tick();
    if (!this.#kept && this.#server && this.isIdle) await this.end();
  }

  async causes(): Promise<Cause[]> {
    if (!this.entry) return [];
    const { listen, upstream } = this.entry;
    const causes = await Promise.all([
      this.#kept?.causes() ?? [],
      this.#proxy.causes(listen),
      driverCauses(upstream),
    ]);
    return causes.flat();
  }

  async end(): Promise<void> {
    const server = this.#server;
    this.#close();
    this.#server = undefined;
    await server?.end();
  }

  #close(): void {
    this.#kept?.close();
    this.#kept = undefined;
    this.#file.unlock();
  }
}

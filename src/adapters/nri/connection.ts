// The plugin's side of NRI: it dials the runtime, registers, answers calls, and dials again after any loss.
//
// The only error that it ever answers is the one that holds a container. An error for a pod's event can corrupt
// containerd's records, so any fault closes the connection, and the runtime then goes on without the plugin.
import { once } from "node:events";
import { connect, type Socket } from "node:net";
import type { Logger } from "pino";
import { Condition } from "../../platform/util/async.ts";
import { errnoOf, messageOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { connections, encodeFrame, type Frame, FrameReader, frameTypes } from "./frames.ts";
import {
  type Container,
  createContainerEvent,
  decode,
  encode,
  type Messages,
  podEvents,
  readContainer,
  readSandbox,
  type Sandbox,
  statusCodes,
} from "./messages.ts";

const redialMs = { first: 250, longest: 2000 };
/** The runtime drops a plugin after 2 s, unless the call names another time. Its calls are serial across the node. */
const longestWaitMs = 1000;
/** A runtime that is frozen still accepts connections. */
const handshakeMs = 30_000;
const mostSandboxes = 65_536;

/** What the runtime tells of one pod when the plugin connects. */
export interface KnownPod {
  sandbox: Sandbox;
  /** Its containers that have not stopped. */
  live: Container[];
}

/** None of these may throw, and only the last may wait. */
export interface Handlers {
  synchronize(pods: KnownPod[]): void;
  podStarts(sandbox: Sandbox): void;
  podEnds(sandbox: Sandbox): void;
  /** Resolves within about `waitMs`, with the reason if the container must be held. */
  admit(sandbox: Sandbox, container: Container, waitMs: number): Promise<string | undefined>;
}

type Answer = Partial<Messages["Response"]>;

/** One connection, from the registration to its end. */
class Session {
  isSynchronized = false;
  readonly #socket: Socket;
  readonly #handlers: Handlers;
  readonly #log: Logger;
  readonly #frames = new FrameReader();
  /** A long list comes in several calls. */
  readonly #listed = new Map<string, KnownPod>();
  #listedContainers: Container[] = [];
  #runtime = "";

  constructor(path: string, handlers: Handlers, log: Logger) {
    this.#socket = connect(path);
    this.#handlers = handlers;
    this.#log = log;
  }

  /** Resolves when either side closes the connection, and rejects with the fault that closed it. */
  async run(): Promise<void> {
    const socket = this.#socket;
    socket.setTimeout(handshakeMs, () => socket.destroy(new Error("the runtime did not take the plugin on")));
    socket.on("data", (chunk: Buffer) => {
      try {
        for (const frame of this.#frames.push(chunk)) this.#receive(frame);
      } catch (error) {
        socket.destroy(error as Error);
      }
    });
    const body = encode("Request", {
      service: "nri.pkg.api.v1alpha1.Runtime",
      method: "RegisterPlugin",
      payload: encode("Register", { name: "volready", index: "50" }),
    });
    socket.write(encodeFrame({ connection: connections.runtime, stream: 1, type: frameTypes.request, body }));
    await once(socket, "close");
  }

  close(): void {
    this.#socket.destroy();
  }

  #receive({ connection, stream, type, body }: Frame): void {
    if (connection === connections.runtime && type === frameTypes.response) {
      const { status } = decode("Response", body);
      if (status?.code) throw new Error(`the runtime refused the plugin: ${status.message.slice(0, 400)}`);
      return;
    }
    if (connection !== connections.plugin || type !== frameTypes.request) {
      throw new Error(`a frame on connection ${connection} has the unexpected type ${type}`);
    }
    Promise.resolve(this.#answer(decode("Request", body))).then(
      (answer) => {
        const response = { connection, stream, type: frameTypes.response, body: encode("Response", answer) };
        if (this.#socket.writable) this.#socket.write(encodeFrame(response));
      },
      (error) => this.#socket.destroy(error),
    );
  }

  #answer({ method, payload, timeoutNano }: Messages["Request"]): Answer | Promise<Answer> {
    switch (method) {
      case "Configure": {
        const { runtime, version } = decode("Configure", payload);
        this.#runtime = escapeName(`${runtime} ${version}`.slice(0, 100));
        const wanted = [...Object.values(podEvents), createContainerEvent];
        const events = wanted.reduce((mask, event) => mask | (1 << (event - 1)), 0);
        return { payload: encode("Configured", { events }) };
      }
      case "Synchronize":
        return this.#synchronize(decode("Synchronize", payload));
      // Older runtimes send every event of a pod this way.
      case "StateChange": {
        const { event, pod } = decode("StateChange", payload);
        return this.#podEvent(event, pod);
      }
      case "RunPodSandbox":
      case "StopPodSandbox":
      case "RemovePodSandbox":
        return this.#podEvent(podEvents[method], decode("PodCall", payload).pod);
      case "CreateContainer": {
        const waitMs = timeoutNano > 0 ? Math.min(longestWaitMs, timeoutNano / 2e6) : longestWaitMs;
        return this.#createContainer(decode("PodCall", payload), waitMs);
      }
      case "Shutdown":
        return {};
      default:
        return { status: { code: statusCodes.unimplemented, message: "volready has no such method" } };
    }
  }

  #synchronize({ pods, containers, more }: Messages["Synchronize"]): Answer {
    for (const sandbox of pods.map(readSandbox)) this.#listed.set(sandbox.id, { sandbox, live: [] });
    for (const container of containers.map(readContainer)) {
      if (!container.hasStopped) this.#listedContainers.push(container);
    }
    if (Math.max(this.#listed.size, this.#listedContainers.length) > mostSandboxes) {
      throw new Error(`the runtime lists more than ${mostSandboxes} pods or containers`);
    }
    if (!more) {
      for (const container of this.#listedContainers)
        this.#listed.get(container.sandboxId)?.live.push(container);
      this.#handlers.synchronize([...this.#listed.values()]);
      this.#log.info({ runtime: this.#runtime, pods: this.#listed.size }, "connected to the runtime by NRI");
      this.#listed.clear();
      this.#listedContainers = [];
      this.#socket.setTimeout(0);
      this.isSynchronized = true;
    }
    return { payload: encode("Synchronized", { more }) };
  }

  #podEvent(event: number, bytes: Uint8Array): Answer {
    const pod = readSandbox(bytes);
    if (event === podEvents.RunPodSandbox) this.#handlers.podStarts(pod);
    if (event === podEvents.StopPodSandbox || event === podEvents.RemovePodSandbox) {
      this.#handlers.podEnds(pod);
    }
    return {};
  }

  async #createContainer({ pod, container }: Messages["PodCall"], waitMs: number): Promise<Answer> {
    const reason = await this.#handlers.admit(readSandbox(pod), readContainer(container), waitMs);
    return reason ? { status: { code: statusCodes.unknown, message: reason } } : {};
  }
}

export class RuntimeConnection {
  readonly #closing = new AbortController();
  #session?: Session;

  /** Keeps a connection to `path` until `close`. */
  constructor(path: string, handlers: Handlers, log: Logger) {
    void this.#keep(path, handlers, log);
  }

  get isConnected(): boolean {
    return this.#session?.isSynchronized ?? false;
  }

  close(): void {
    this.#closing.abort();
    this.#session?.close();
  }

  async #keep(path: string, handlers: Handlers, log: Logger): Promise<void> {
    const { signal } = this.#closing;
    const never = new Condition();
    let lastCause: string | undefined;
    for (let failures = 0; !signal.aborted; failures++) {
      const session = new Session(path, handlers, log);
      this.#session = session;
      const cause = await session.run().then(() => "the runtime closed the connection", causeOf);
      this.#session = undefined;
      if (session.isSynchronized) failures = 0;
      if (!signal.aborted && (session.isSynchronized || cause !== lastCause)) {
        log.warn(
          { socket: path, cause },
          "no NRI connection; containers start without volready until it is back",
        );
      }
      lastCause = cause;
      await never.wait(Math.min(redialMs.first * 2 ** failures, redialMs.longest), signal);
    }
  }
}

const causeOf = (error: unknown): string =>
  errnoOf(error) === "ENOENT"
    ? "the socket does not exist; `volready doctor` says how to turn NRI on"
    : escapeName(messageOf(error));

// Tells whether a driver is there, by an idle connection that ends when the driver does. It is a whole HTTP/2
// session, since a gRPC server that stops waits for a client that has not said hello.
import http2, { type ClientHttp2Session } from "node:http2";
import { connect } from "node:net";
import { within } from "../../../platform/util/async.ts";
import { errnoOf } from "../../../platform/util/errors.ts";
import { probeMs } from "./front.ts";

/** A driver that is `gone` refuses a dial. One that is `silent` takes it, and has yet to say hello. */
export type Presence = "answers" | "silent" | "gone";

export class DriverWatch {
  readonly #onChange: () => void;
  #held?: { inode: bigint; session: ClientHttp2Session; presence: Promise<Presence> };

  /** `onChange` is called when a driver says hello, and when one that had hangs up. */
  constructor(onChange: () => void) {
    this.#onChange = onChange;
  }

  /** Of the driver behind the socket `path`, which has this inode. */
  async presenceAt(path: string, inode: bigint): Promise<Presence> {
    if (this.#held?.inode !== inode || this.#held.session.destroyed) {
      this.close();
      this.#held = { inode, ...this.#dial(path) };
    }
    return (await within(probeMs, this.#held.presence)) ?? "silent";
  }

  close(): void {
    this.#held?.session.destroy();
    this.#held = undefined;
  }

  #dial(path: string): { session: ClientHttp2Session; presence: Promise<Presence> } {
    const socket = connect(path);
    const session = http2.connect("http://localhost", { createConnection: () => socket });
    const presence = new Promise<Presence>((resolve) => {
      socket.on("error", (error) => resolve(errnoOf(error) === "ECONNREFUSED" ? "gone" : "silent"));
      session.on("error", () => {}).on("close", () => resolve("silent"));
      session.once("remoteSettings", () => {
        resolve("answers");
        this.#onChange();
        session.on("close", this.#onChange);
      });
    });
    return { session, presence };
  }
}

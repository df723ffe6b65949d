// The API server and the driver, with the objects, answers and faults that a script gives them.
import { NoKubeconfig, PodUnreadable } from "../../../src/platform/kubernetes/unreadable.ts";
import { ApiServer } from "../edges/api-server.ts";
import { codes, Driver, decode, type Reply } from "../edges/driver.ts";
import type { Transcript } from "./transcript.ts";

export class ScriptedApiServer extends ApiServer {
  transcript: Transcript;
  isUnconfigured = false;
  /** By the end of its path, as in "persistentvolumes/pv". Each gets the usual object, and may change it. */
  readonly #edits = new Map<string, (object) => void>();
  readonly #faults = new Map<string, number | "hangs" | "no kubeconfig">();

  claim(name: string, { annotations, ...spec }): void {
    this.#edits.set(`persistentvolumeclaims/${name}`, (claim) =>
      Object.assign(claim, { metadata: { annotations }, spec: { ...claim.spec, ...spec } }),
    );
  }

  volume(spec: object, name = "pv"): void {
    this.#edits.set(`persistentvolumes/${name}`, (volume) => Object.assign(volume.spec, spec));
  }

  /** For each request whose path has `part`. A number is the status of the answer. */
  trouble(part: string, fault: number | "hangs" | "no kubeconfig"): void {
    this.transcript.step(`requests for ${part}: ${fault}`);
    this.#faults.set(part, fault);
    if (part === "pods") this.health = "stale watch";
  }

  heal(): void {
    this.transcript.step("the API server is well again");
    this.#faults.clear();
    this.health = "well";
    this.notify();
  }

  override delayOf(path: string): number {
    if (path.includes("/persistentvolume"))
      this.transcript.effect("api", path.split("/").slice(-2).join(" "));
    return this.#faultOf(path) === "hangs" ? 1e9 : super.delayOf(path);
  }

  override get(path: string, event?): object | undefined {
    if (this.isUnconfigured) throw new PodUnreadable("the configuration has no kubernetes section");
    const fault = this.#faultOf(path);
    if (fault === "no kubeconfig") throw new NoKubeconfig("the node has no kubeconfig");
    if (typeof fault === "number") throw new PodUnreadable(`the API server answered ${fault}`, fault);
    if (event) {
      const { involvedObject, type, reason, message } = event;
      const text =
        type === "Normal" ? message.replace(/(?<= s)\. .*?(?=(\. (Its|The|A) .*)?$)/, "") : message;
      this.transcript.effect(
        type === "Normal" ? "event" : "warning",
        `${involvedObject.name} ${reason}: ${text}`,
      );
    }
    const object = super.get(path.replace(/claims\/.*/, "claims/claim").replace(/volumes\/.*/, "volumes/pv"));
    this.#edits.get(path.split("/").slice(-2).join("/"))?.(object);
    return object;
  }

  #faultOf(path: string) {
    return [...this.#faults].find(([part]) => path.includes(part))?.[1];
  }
}

export class ScriptedDriver extends Driver {
  transcript: Transcript;
  /** By method. One that gives nothing leaves the answer to the usual driver. */
  readonly habits: Record<string, (request, usual: () => Reply) => Reply | undefined> = {};

  override answer(method: string, bytes: Buffer): Reply {
    const name = method.slice(method.lastIndexOf("/") + 1);
    if (bytes[0] === 0xff) return { code: codes.internal };
    const request = decode(name, bytes);
    const usual = () => super.answer(method, bytes);
    const reply = this.habits[name]?.(request, usual) ?? usual();
    const group = request.capability?.mount?.group;
    const words = [
      name,
      request.path || request.staging,
      group && `with group ${group}`,
      reply.code && `fails with ${reply.code}`,
    ];
    if (name.endsWith("Volume")) this.transcript.effect("driver", words.filter(Boolean).join(" "));
    return reply;
  }
}

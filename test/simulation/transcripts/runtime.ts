// The container runtime's calls of its NRI plugin, as a script makes them.
import { containerOf, sandboxOf } from "../runtime.ts";
import type { Rig, ScriptPod } from "./rig.ts";
import { inWords } from "./transcript.ts";

/** This runtime names the user, unless `fields` say otherwise. */
const described = (pod: ScriptPod, fields?: object) => ({
  ...containerOf({ ...pod, kind: { ...pod.kind, namesUser: true } }),
  ...fields,
});

export class ScriptedRuntime {
  readonly #rig: Rig;

  constructor(rig: Rig) {
    this.#rig = rig;
  }

  async runSandbox(pod: ScriptPod, id?: string): Promise<void> {
    this.#rig.say(`run the sandbox ${id ?? pod.name}`);
    this.#rig.daemon.plugin.podStarts(sandboxOf(pod, id));
    await this.#rig.pass(0.3);
  }

  async stopSandbox(pod: ScriptPod): Promise<void> {
    this.#rig.say(`stop the sandbox ${pod.name}`);
    this.#rig.daemon.plugin.podEnds(sandboxOf(pod));
    await this.#rig.pass(0.1);
  }

  async create(pod: ScriptPod, fields: object = {}, id?: string): Promise<void> {
    const { clock, transcript, daemon } = this.#rig;
    const told = Object.entries(fields).map(([key, value]) => inWords({ [key]: value ?? "unknown" }));
    const done = transcript.step(
      `create a container of ${pod.name}${told.length > 0 ? ` with ${told.join(", ")}` : ""}`,
    );
    const askedAt = clock.elapsed;
    const reason = await daemon.plugin.admit(sandboxOf(pod, id), described(pod, fields), 1000);
    const waited = clock.elapsed - askedAt;
    done(
      `${reason ?? "it starts"}${waited >= 1000 ? ", after the whole wait" : waited > 0 ? "" : " at once"}`,
    );
    await this.#rig.pass(0.03);
  }

  /** As after a connection. Each pod has one container, which runs. */
  async list(...pods: (ScriptPod & { container?: object })[]): Promise<void> {
    this.#rig.say(`the runtime lists ${pods.map(({ name }) => name).join(" and ") || "no pod"}`);
    this.#rig.daemon.plugin.synchronize(
      pods.map((pod) => ({ sandbox: sandboxOf(pod), live: [described(pod, pod.container)] })),
    );
    await this.#rig.pass(0.3);
  }

  /** A new pod, with its first container. */
  async run(traits?: Parameters<Rig["pod"]>[0], fields?: object): Promise<ScriptPod> {
    const pod = await this.#rig.pod(traits);
    await this.create(pod, fields);
    return pod;
  }
}

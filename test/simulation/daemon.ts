// One life of the daemon: the real workers and jobs, behind a stand-in for the CSI proxy that takes the same steps
// as src/adapters/csi/publish/publisher.ts, without gRPC.
import { Standing } from "../../src/adapters/csi/standing.ts";
import type { JobResult } from "../../src/core/jobs/job.ts";
import { JobManager } from "../../src/core/jobs/manager.ts";
import type { DesiredState } from "../../src/core/prepare/desired.ts";
import type { View } from "../../src/core/prepare/model.ts";
import type { PodSpec } from "../../src/core/workers/pod.ts";
import { Workers } from "../../src/core/workers/workers.ts";
import type { PrepareRequest } from "../../src/platform/schema/request.ts";
import { openTree } from "./engine.ts";
import type { PodKind } from "./history.ts";
import type { World } from "./world.ts";

export interface PodRecord {
  since?: number;
  isSweeping?: boolean;
  view?: View;
  ownView?: number;
}

/** What the state directory holds. It outlives the daemon. */
export interface Records {
  stage?: View;
  pods: Map<string, PodRecord>;
}

export interface Publish {
  name: string;
  target: string;
  kind: PodKind;
  onSwept(result: JobResult): void;
}

export const labelOf = ({ level }: PodKind): string | undefined =>
  level && `system_u:object_r:container_file_t:${level}`;

const quiet = { started() {}, progressed() {}, joined() {}, finished() {} };
const full = Object.assign(new Error("the state directory is full"), { code: "ENOSPC" });

const resolve = async ({ group, label, policy }: PrepareRequest): Promise<DesiredState> => ({
  group: group as number,
  label,
  superPrivileged: false,
  policy: policy === "Always" ? "always" : "on-root-mismatch",
  modes: group === undefined ? "keep" : "kubelet",
  exclude: [],
  rootOnly: false,
  allowOutsideLinks: true,
});

export class Daemon {
  readonly standing: Standing;
  readonly #world: World;
  readonly #workers: Workers;
  readonly #stored: Records;
  /** As the daemon remembers them, which is more than it could store. */
  readonly #known: Records;

  /** `onError` hears of any job that ends in an error, which no history should cause. */
  constructor(world: World, stored: Records, onError: (error: Error) => void) {
    const finished = ({ error }) => error && error.constructor.name !== "ViewInTheWay" && onError(error);
    const jobs = new JobManager({} as never, { ...quiet, finished } as never, 0);
    const clock = world.scheduler;
    this.#world = world;
    this.#stored = stored;
    this.#known = { stage: stored.stage, pods: new Map(stored.pods) };
    this.standing = new Standing(() => clock.elapsed());
    this.#workers = new Workers({
      clock,
      jobs,
      reporter: quiet,
      limits: { walks: 1, queue: 1 },
      pacing: {},
      resolve,
      open: (path) => openTree(world, path),
    });
  }

  resume(publishes: Publish[]): void {
    for (const publish of publishes) {
      const record = this.#known.pods.get(publish.target);
      if (record?.since !== undefined)
        void this.#workers.notePod(this.#specOf(publish, record), record.isSweeping);
    }
  }

  async stage(publish: Publish, path: string, isForPublish: boolean) {
    const spec = this.#specOf(publish, {});
    const store = (view: View) => {
      this.#known.stage = view;
      this.#stored.stage = this.#world.isStateFull ? undefined : view;
    };
    const ofStage: PodSpec = {
      ...spec,
      id: isForPublish ? spec.id : path,
      request: { ...spec.request, path },
      beforeRemount: async (view) => {
        store(view);
        if (this.#world.isStateFull) throw full;
      },
      afterRemount: async (view) => store(view),
    };
    return this.#workers.setView(ofStage, () => this.#known.stage, isForPublish);
  }

  unstage(): void {
    this.#known.stage = this.#stored.stage = undefined;
  }

  /** Resolves with the result that lets the pod start, or else with nothing. */
  async publish(
    publish: Publish,
    stage: string | undefined,
    isRunning: boolean,
    isGone: () => boolean,
  ): Promise<JobResult | undefined> {
    const world = this.#world;
    const { target } = publish;
    const { idmap, labelBy } = world.setting;
    const known = this.#known.pods.get(target);
    const wasMounted = world.mounts.has(target);
    let { view = this.#known.stage } = known ?? {};
    let failed: PodSpec["failed"];
    if (!wasMounted && stage && (idmap || labelBy === "mount")) {
      const outcome = await this.stage(publish, stage, true);
      if (outcome.problem || isGone()) return undefined;
      ({ view, failed } = outcome);
    }
    const record = { ...known, view };
    this.#put(target, record);
    world.mount(target, stage);

    const spec = this.#specOf(publish, record);
    const ticket = this.#workers.addPod({
      ...spec,
      failed,
      runningSince: record.since ?? (isRunning ? 0 : undefined),
    });
    const result = await ticket.ready;
    ticket.forget();
    if (ticket.isViewInTheWay) {
      await this.unpublish(target);
      if (!isGone()) world.unmount(target);
    }
    if (result.state === "cancelled") {
      if (known?.since === undefined) this.#update(target, { since: undefined, isSweeping: false });
      return undefined;
    }
    this.#update(target, { since: ticket.since, isSweeping: ticket.isAhead });
    return result;
  }

  async unpublish(target: string): Promise<void> {
    this.#known.pods.delete(target);
    this.#stored.pods.delete(target);
    await this.#workers.removePod(target);
  }

  #put(target: string, record: PodRecord): boolean {
    this.#known.pods.set(target, record);
    if (this.#world.isStateFull) this.#stored.pods.delete(target);
    else this.#stored.pods.set(target, record);
    return !this.#world.isStateFull;
  }

  #update(target: string, changes: PodRecord): boolean {
    const record = this.#known.pods.get(target);
    return !record || this.#put(target, { ...record, ...changes });
  }

  #specOf({ name, target, kind, onSwept }: Publish, record: PodRecord): PodSpec {
    const { headStart, idmap, labelBy } = this.#world.setting;
    const group = kind.readOnly ? undefined : kind.fsGroup;
    const mustStore = async (changes: PodRecord) => {
      if (!this.#update(target, changes)) throw full;
    };
    return {
      id: target,
      request: {
        path: target,
        group,
        policy: kind.policy,
        label: labelBy && !kind.readOnly ? labelOf(kind) : undefined,
      },
      caller: { door: "csi" },
      bestEffort: true,
      identity: { namespace: "test", name },
      users: kind.readOnly ? [] : kind.namesUser ? [kind.user] : undefined,
      runningSince: record.since,
      start: {
        backgroundAfterSeconds: headStart ? 0.1 : undefined,
        idmap: idmap ? "group" : "off",
        inUserNamespace: kind.inUserNamespace,
        context: labelBy === "mount" ? labelOf(kind) : undefined,
      },
      view: record.view,
      ownView: record.ownView,
      beforeRemount: (view) => mustStore({ view, ownView: view.mapping?.group.shown ?? group }),
      afterRemount: async (view, hasChanged) =>
        void this.#update(target, {
          view,
          ownView: hasChanged ? (view.mapping?.group.shown ?? group) : record.ownView,
        }),
      beforeEarlyStart: (since) => mustStore({ since, isSweeping: true }),
      onSwept: (result) => {
        if (result.state === "cancelled") return;
        this.#update(target, { isSweeping: false });
        onSwept(result);
      },
    };
  }
}

// A volume's life on one node, as data. A step names its pod and its entry by a number that is taken modulo those
// that fit, so any step can be left out and the rest still play.
import { generator } from "./edges/clock.ts";

export interface PodKind {
  user: number;
  /** Whether its containers name that user. If not, volready must take every owner for the pod's. */
  namesUser: boolean;
  fsGroup?: number;
  /** The supplemental group of a pod that has no `fsGroup`. */
  otherGroup?: number;
  policy: "Always" | "OnRootMismatch";
  readOnly?: boolean;
  inUserNamespace?: boolean;
  /** Its SELinux level. Without one, the runtime makes one up. */
  level?: string;
  /** Changes its object at the API server. Only the transcripts use it. */
  edit?(pod: object): void;
}

/** The keys that a reload may change. */
export interface Reloadable {
  /** `backgroundAfterSeconds`. */
  headStart?: number;
  idmap?: "group" | "group-and-owner";
  passthrough?: boolean;
}

/** The daemon's config, and the node around it. */
export interface Setting extends Reloadable {
  /** With `nri`, the claim is a hostPath one. */
  source: "csi" | "nri";
  modes?: "kubelet" | "kubelet-read-only" | "keep-private" | "keep" | "needed";
  owner?: "pod";
  /** With either, `label` is `pod` and SELinux is on. */
  labelBy?: "walk" | "mount";
  onFailure?: "fail";
  tracking?: "track" | "limit";
  /** `allowedPaths: []`. */
  forbidsPaths?: boolean;

  /** A `directory` lies on a shared XFS with project quotas. */
  storage: "device" | "directory" | "no xattrs";
  rootMode: number;
  accessMode: "ReadWriteOnce" | "ReadWriteOncePod";
  stages: boolean;
  /** The driver answers from its own memory, without a look at the mount table. */
  driverRemembers: boolean;
  /** How long a walk takes, the driver, and each step in replacing a mount. */
  msForEachEntry: number;
  msForDriver: number;
  msForMount: number;
  /** Decides how long each call takes. */
  timing: number;
}

export const plainSetting: Setting = {
  source: "csi",
  storage: "device",
  rootMode: 0o755,
  accessMode: "ReadWriteOnce",
  stages: true,
  driverRemembers: false,
  msForEachEntry: 40,
  msForDriver: 5,
  msForMount: 2,
  timing: 1,
};

export type Act =
  | { does: "make"; pod: number; at: number; isDirectory: boolean; mode: number }
  | { does: "chmod"; pod: number; at: number; mode: number }
  | { does: "chgrp"; pod: number; at: number }
  | { does: "rename"; pod: number; at: number; to: number };

export type Step =
  | Act
  /** Root adds an entry, as a backup tool does. */
  | { does: "restore"; at: number; isDirectory: boolean; mode: number; uid: number; gid: number }
  | { does: "schedule"; pod: PodKind }
  | { does: "delete"; pod: number }
  /** Waits `for` the daemon's next such deed or a pod's start, and then lets that many calls to the edges finish. */
  | { does: "wait"; for?: "remount" | "write" | "start"; calls: number }
  | { does: "make immutable" | "break listing" | "fail one listing"; at: number }
  | { does: "step clock" | "pass"; seconds: number }
  | { does: "reload"; to: Reloadable }
  | { does: "trouble API server"; health: "stale watch" | "slow" | "down" }
  | {
      does:
        | "settle"
        | "restart container"
        | "restart kubelet"
        | "restart driver"
        | "kill daemon"
        | "restart daemon"
        | "start daemon"
        | "detach"
        | "fill state directory"
        | "refuse mappings"
        | "heal";
    };

export interface History {
  setting: Setting;
  steps: Step[];
}

function choices(seed: number) {
  const random = generator(seed);
  const below = (count: number): number => Math.floor(random() * count);
  return {
    below,
    one: <T>(...options: T[]): T => options[below(options.length)],
    chance: (percent: number): boolean => below(100) < percent,
  };
}

function settingOf({ below, one, chance }: ReturnType<typeof choices>): Setting {
  const node: Setting = {
    ...plainSetting,
    storage: one("device", "device", "device", "device", "directory", "directory", "no xattrs"),
    stages: chance(75),
    driverRemembers: chance(40),
    msForEachEntry: one(2, 40, 40, 150),
    msForDriver: one(5, 5, 5, 200),
    msForMount: one(2, 2, 200),
    timing: below(1000),
  };
  const options = (): Partial<Setting> => ({
    modes: one(undefined, "kubelet", "kubelet-read-only", "keep-private", "needed", "keep"),
    owner: chance(25) ? "pod" : undefined,
    tracking: one(undefined, "track", "limit"),
  });
  const share = below(100);
  if (share < 25) return node;
  if (share < 40) {
    const nri = { source: "nri", storage: "directory", rootMode: one(0o755, 0o777) } as const;
    const chosen = chance(70) ? options() : {};
    return { ...node, ...nri, ...chosen, modes: chosen.modes ?? "needed" };
  }
  const isFast = share < 85;
  return {
    ...node,
    ...(chance(isFast ? 20 : 90) && options()),
    accessMode: chance(node.stages ? 5 : 40) ? "ReadWriteOncePod" : "ReadWriteOnce",
    headStart: isFast && chance(65) ? one(0, 0.1, 0.1) : undefined,
    idmap: isFast && chance(70) ? one("group", "group", "group-and-owner") : undefined,
    labelBy: one(undefined, undefined, undefined, "walk", "mount"),
    onFailure: chance(12) ? "fail" : undefined,
    forbidsPaths: chance(1) || undefined,
  };
}

export const isDefault = (setting: Setting): boolean =>
  setting.source === "csi" &&
  Object.entries(setting).every(([key, value]) => key in plainSetting || value === undefined);

export function historyOf(seed: number): History {
  const chooser = choices(seed);
  const { below, one, chance } = chooser;
  const setting = settingOf(chooser);
  const mode = () => one(0o600, 0o600, 0o400, 0o640, 0o644, 0o660);
  const any = () => below(60);
  const restore = (): Step => ({
    does: "restore",
    at: any(),
    isDirectory: chance(35),
    mode: mode(),
    uid: one(0, 1000, 1000, 1001),
    gid: one(0, 1000, 2000, 2000, 3000),
  });
  const pod = (): PodKind => ({
    user: one(1000, 1000, 1001),
    namesUser: chance(80),
    ...(chance(12)
      ? { otherGroup: one(2000, 2000, 3000) }
      : { fsGroup: chance(2) ? 0 : one(2000, 2000, 2000, 2000, 3000, 3000, 4000) }),
    policy: one("OnRootMismatch", "OnRootMismatch", "Always"),
    readOnly: chance(6) || undefined,
    inUserNamespace: (setting.idmap && chance(8)) || undefined,
    level: setting.labelBy && one("s0:c1", "s0:c1", "s0:c1", "s0:c2", undefined),
  });
  const make = (): Step => ({ does: "make", pod: any(), at: any(), isDirectory: chance(35), mode: mode() });
  const act = (): Step =>
    one<() => Step>(
      make,
      make,
      () => ({ does: "chmod", pod: any(), at: any(), mode: one(0o600, mode()) }),
      () => ({ does: "chmod", pod: any(), at: any(), mode: 0o600 }),
      () => ({ does: "chgrp", pod: any(), at: any() }),
      () => ({ does: "rename", pod: any(), at: any(), to: any() }),
    )();
  const reload = (): Step => ({
    does: "reload",
    to: isDefault(setting)
      ? { passthrough: chance(70) }
      : one<Reloadable>(
          { passthrough: chance(70) },
          { idmap: one(undefined, "group") },
          { headStart: one(undefined, 0.1) },
        ),
  });
  const fault = (): Step =>
    one<() => Step>(
      () => ({ does: "kill daemon" }),
      () => ({ does: one("kill daemon", "restart daemon") }),
      () => ({ does: "restart daemon" }),
      () => ({ does: "restart kubelet" }),
      () => ({ does: one("restart driver", "restart driver", "detach") }),
      () => ({ does: one("make immutable", "break listing", "fail one listing"), at: any() }),
      () => ({ does: "trouble API server", health: one("stale watch", "stale watch", "slow", "down") }),
      () => ({ does: one("fill state directory", "refuse mappings", "restart container") }),
      () => (chance(30) ? { does: "step clock", seconds: one(-3600, 3600) } : restore()),
      () => (chance(70) ? reload() : { does: "pass", seconds: one(6, 6, 40) }),
    )();
  const wait = (): Step =>
    one<() => Step>(
      () => ({ does: "wait", calls: 1 + below(40) }),
      () => ({ does: "wait", calls: 1 + below(8) }),
      () => ({ does: "wait", for: "write", calls: below(6) }),
      () => ({ does: "wait", for: "start", calls: below(3) }),
      () => ({
        does: "wait",
        for: setting.idmap || setting.labelBy === "mount" ? "remount" : "start",
        calls: below(3),
      }),
    )();

  const steps: Step[] = Array.from({ length: 1 + below(5) }, restore);
  // Chance alone seldom puts a second pod or a fault into a sweep, so some histories begin with one.
  const isAimed =
    (setting.headStart !== undefined || setting.idmap !== undefined) &&
    setting.msForEachEntry > 2 &&
    chance(30);
  if (isAimed) {
    const first = { ...pod(), fsGroup: 2000, readOnly: undefined };
    const beside = chance(50)
      ? { ...pod(), fsGroup: undefined, otherGroup: 2000, user: 2001 - first.user }
      : pod();
    steps.push(
      { does: "schedule", pod: first },
      { does: "settle" },
      make(),
      restore(),
      restore(),
      { does: "delete", pod: 0 },
      { does: "settle" },
    );
    const changed =
      setting.headStart === undefined || chance(20) ? { fsGroup: 3000 } : ({ policy: "Always" } as const);
    steps.push({ does: "schedule", pod: { ...first, ...changed } }, { does: "wait", for: "start", calls: 0 });
    if (chance(60)) steps.push({ does: "schedule", pod: beside }, { does: "wait", for: "start", calls: 0 });
    steps.push(act(), chance(40) ? fault() : act(), act());
  }
  for (let turn = isAimed ? below(3) : 2 + below(3); turn > 0; turn--) {
    if (chance(12)) steps.push(fault());
    steps.push({ does: "schedule", pod: pod() });
    if (chance(10)) steps.push({ does: "schedule", pod: pod() });
    for (let rest = below(4); rest > 0; rest--)
      steps.push(wait(), chance(35) ? fault() : chance(12) ? { does: "delete", pod: any() } : act());
    if (chance(70)) steps.push({ does: "settle" }, act());
    else if (chance(50)) steps.push({ does: "wait", for: "start", calls: 0 });
    if (chance(65)) steps.push({ does: "delete", pod: 0 });
    if (chance(40)) steps.push({ does: "wait", calls: 30 });
    if (chance(60)) steps.push({ does: chance(40) ? "heal" : "start daemon" });
  }
  return { setting, steps };
}

/** Each history that lacks one step of this one, one setting, or one trait of a pod. */
export function* simpler({ setting, steps }: History): Generator<History> {
  for (const at of steps.keys()) yield { setting, steps: steps.toSpliced(at, 1) };
  for (const [key, value] of Object.entries(setting)) {
    const isFixed =
      key === "timing" || key === "source" || (/storage|modes/.test(key) && setting.source === "nri");
    if (!isFixed && value !== plainSetting[key])
      yield { setting: { ...setting, [key]: plainSetting[key] }, steps };
  }
  const plainPod = {
    namesUser: true,
    policy: "OnRootMismatch",
    readOnly: undefined,
    inUserNamespace: undefined,
  };
  for (const [at, step] of steps.entries()) {
    if (step.does === "wait") yield { setting, steps: steps.with(at, { does: "settle" }) };
    for (const [key, value] of step.does === "schedule" ? Object.entries(plainPod) : []) {
      if (step.pod[key] !== value)
        yield { setting, steps: steps.with(at, { ...step, pod: { ...step.pod, [key]: value } }) };
    }
  }
}

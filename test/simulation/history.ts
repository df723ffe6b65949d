// A volume's life on one node, as data. A step names its pod and its entry by a number that is taken modulo those
// that fit, so any step can be left out and the rest still play.
export interface PodKind {
  user: number;
  /** Whether its containers name that user. If not, volready must take every owner for the pod's. */
  namesUser: boolean;
  fsGroup?: number;
  policy: "Always" | "OnRootMismatch";
  readOnly: boolean;
  inUserNamespace: boolean;
  /** Its SELinux level. */
  level?: string;
}

export interface Setting {
  headStart: boolean;
  idmap: boolean;
  labelBy?: "walk" | "mount";
  /** Whether the driver stages. */
  stages: boolean;
  /** Without xattrs the mark goes to the state directory, and nothing can be mapped. */
  hasXattrs: boolean;
}

export type Step =
  | { does: "restore"; at: number; isDirectory: boolean; mode: number; uid: number; gid: number }
  | { does: "schedule"; pod: PodKind }
  | { does: "delete"; pod: number }
  | { does: "make"; pod: number; at: number; isDirectory: boolean; mode: number }
  | { does: "chmod"; pod: number; at: number; mode: number }
  | { does: "chgrp"; pod: number; at: number }
  | { does: "rename"; pod: number; at: number; to: number }
  /** Lets that many of the daemon's calls to the disk finish. */
  | { does: "wait"; calls: number }
  | { does: "freeze" | "break listing" | "fail one listing"; at: number }
  | { does: "step clock"; seconds: number }
  | {
      does:
        | "settle"
        | "relabel"
        | "restart kubelet"
        | "kill daemon"
        | "restart daemon"
        | "start daemon"
        | "lose API server"
        | "fill state directory"
        | "heal";
    };

export interface History {
  setting: Setting;
  steps: Step[];
}

/** A linear congruential generator is enough to choose steps, and a hundred times faster than fast-check's. */
function generator(seed: number) {
  let state = Math.imul(seed + 1, 0x9e3779b1) >>> 0;
  const below = (count: number): number => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * count);
  };
  return {
    below,
    one: <T>(...choices: T[]): T => choices[below(choices.length)],
    chance: (percent: number) => below(100) < percent,
  };
}

export function historyOf(seed: number): History {
  const { below, one, chance } = generator(seed);
  const isDefault = chance(40);
  const setting: Setting = {
    headStart: !isDefault && chance(60),
    idmap: !isDefault && chance(60),
    labelBy: isDefault ? undefined : one(undefined, undefined, "walk", "mount"),
    stages: chance(80),
    hasXattrs: chance(88),
  };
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
    fsGroup: chance(8) ? undefined : one(2000, 2000, 2000, 2000, 3000, 3000, 4000),
    policy: one("OnRootMismatch", "OnRootMismatch", "Always"),
    readOnly: chance(7),
    inUserNamespace: setting.idmap && chance(8),
    level: setting.labelBy && one("s0:c1", "s0:c1", "s0:c1", "s0:c2", undefined),
  });
  const act = (): Step =>
    one<Step>(
      { does: "make", pod: any(), at: any(), isDirectory: chance(35), mode: mode() },
      { does: "make", pod: any(), at: any(), isDirectory: chance(35), mode: mode() },
      { does: "chmod", pod: any(), at: any(), mode: 0o600 },
      { does: "chmod", pod: any(), at: any(), mode: mode() },
      { does: "chgrp", pod: any(), at: any() },
      { does: "rename", pod: any(), at: any(), to: any() },
    );
  const fault = (): Step =>
    one<Step>(
      ...(
        [
          "kill daemon",
          "kill daemon",
          "restart daemon",
          "restart daemon",
          "restart kubelet",
          "relabel",
        ] as const
      ).map((does) => ({ does })),
      { does: one("freeze", "break listing", "fail one listing"), at: any() },
      { does: one("fill state directory", "lose API server") },
      chance(50) ? { does: "step clock", seconds: one(-3600, 3600) } : restore(),
    );

  const steps: Step[] = Array.from({ length: 1 + below(4) }, restore);
  for (let turn = 2 + below(3); turn > 0; turn--) {
    if (chance(12)) steps.push(fault());
    steps.push({ does: "schedule", pod: pod() });
    if (chance(12)) steps.push({ does: "schedule", pod: pod() });
    for (let rest = below(4); rest > 0; rest--) {
      steps.push(
        { does: "wait", calls: 1 + below(8) },
        chance(35) ? fault() : chance(12) ? { does: "delete", pod: any() } : act(),
      );
    }
    if (chance(70)) steps.push({ does: "settle" }, act());
    if (chance(65)) steps.push({ does: "delete", pod: 0 });
    if (chance(60)) steps.push({ does: chance(30) ? "heal" : "start daemon" });
  }
  return { setting, steps };
}

/** Each history that lacks one step of this one, or one setting. */
export function simpler({ setting, steps }: History): History[] {
  const plain: Partial<Setting>[] = [
    { headStart: false },
    { idmap: false },
    { labelBy: undefined },
    { stages: true },
    { hasXattrs: true },
  ];
  return [
    ...steps.map((_, at) => ({ setting, steps: steps.toSpliced(at, 1) })),
    ...plain
      .filter((change) => Object.entries(change).some(([key, value]) => setting[key] !== value))
      .map((change) => ({ setting: { ...setting, ...change }, steps })),
  ];
}

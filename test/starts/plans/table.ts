// The planner, as a table. Each row changes a volume that is prepared for group 2000, or the pod that asks for it, and
// gives the parts of the plan that matter to it. The mutation tests read the table too, outside vitest.
import { formatMark, parseMark } from "../../../src/core/prepare/mark-format.ts";
import { plan } from "../../../src/core/prepare/plan.ts";

export type Row = [name: string, situation: object, expected: object];

export const label = "system_u:object_r:container_file_t:s0:c1";
export const otherLabel = "system_u:object_r:container_file_t:s0:c2";
export const mapped = { group: { onDisk: 2000, shown: 3000 } };
/** It also shows the files of user 999 as those of user 1000, who is the pod's. */
export const withOwner = { ...mapped, owner: { onDisk: 999, shown: 1000 } };
export const neighbour = { name: "default/old", group: 2000, users: [1001], since: 5 };
export const stranger = { group: "unknown", users: undefined, since: 0 };

export const always = { policy: "always" };
export const noGroup = { group: undefined, modes: "keep" };
export const headStart = { backgroundAfterSeconds: 2 };
export const through = (mapping) => ({
  root: { gid: mapping.group.shown },
  mount: { isMapped: true },
  lastMapping: mapping,
  view: { mapping },
});
export const containers = (...users) => ({
  access: { containers: users.map((user) => ({ name: "app", groups: [], writes: true, ...user })) },
});

export const sweepOwed = "v3:ownership=sweep,group=sweep@7;users=1001;group=2000";
export const leftoversListed = 'v3:ownership=leftovers,group=leftovers;group=2000;left=[["key",0,0,256]]';
export const leftoversUnlisted = "v3:ownership=leftovers,group=leftovers;group=2000";

export const skip = { action: "skip" };
export const walk = (whyNotFaster, more = {}) => ({
  action: "walk",
  whyNotFaster,
  headStartMs: undefined,
  ...more,
});

/** Marks are given as their text, in which the time of the first write is 1. An empty mark is `none`. */
function planOf({ root = {}, mount = {}, mark = "", above, lastMapping, served, usualOwner, ...asked }) {
  const { want = {}, start = {}, pod = {}, ...pods } = asked;
  const desired = { group: 2000, policy: "on-root-mismatch", modes: "kubelet", exclude: [], ...want };
  const observed = {
    now: 1000,
    root: { uid: 0, gid: 2000, mode: 0o2775, isDirectory: true, ...root },
    mount: { storage: "block", isReplaceable: true, takesLabels: true, takesContext: true, ...mount },
    marks: mark ? [parseMark(mark)] : [],
    marksAbove: above ? [parseMark(above)] : [],
    podMounts: [],
    ...{ lastMapping, served, usualOwner },
  };
  const forPod = {
    served: [{ group: desired.group, users: [1000], ...pod }],
    start: { idmap: "off", ...start },
  };
  const made = plan(observed, desired, {
    occasion: "start",
    others: [],
    ...(pods.occasion === "request" ? { served: [] } : forPod),
    ...pods,
  });
  const textOf = (each) =>
    each &&
    (formatMark({ ...each, pods: each.pods && { ...each.pods, since: each.pods.since ?? 1 } }) ?? "none");
  return { ...made, mark: textOf(made.mark), during: textOf(made.during) };
}

/** An object may have more keys than are expected, and an array no more items. */
function differences(actual, expected, path: string): string[] {
  const differs = [
    `${path} is ${JSON.stringify(actual)}, not ${expected instanceof RegExp ? expected : JSON.stringify(expected)}`,
  ];
  if (expected instanceof RegExp) return expected.test(actual) ? [] : differs;
  if (typeof expected !== "object") return actual === expected ? [] : differs;
  if (typeof actual !== "object" || actual.length !== expected.length) return differs;
  return Object.entries(expected).flatMap(([key, value]) =>
    differences(actual[key], value, `${path}.${key}`),
  );
}

/** A refusal counts as the plan `{ refusal: MESSAGE }`. */
export function faultsIn(situation, expected): string[] {
  try {
    return differences(planOf(situation), expected, "plan");
  } catch (error) {
    return differences(
      { refusal: error.message },
      expected.refusal ? expected : { refusal: undefined },
      "plan",
    );
  }
}

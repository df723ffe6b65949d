// Reads the few entries that a walk could not change, so that the mark can list them and the next start can mend them.
import { escapeName, unescapeName } from "../../platform/util/escape.ts";
import type { DesiredState } from "./desired.ts";
import { swapped } from "./mapping.ts";
import type { Leftover } from "./mark-format.ts";
import type { Order, Walk } from "./model.ts";
import type { Tree } from "./tree.ts";

type Subject = { tree: Tree; desired: DesiredState; plan: Walk };

/** Those of `paths` that differ from `order`, as they are on disk now. They are few, so it is not stoppable. */
export async function leftoversAmong(
  { tree, desired, plan }: Subject,
  order: Order,
  paths: Buffer[],
): Promise<Leftover[]> {
  const { owner, group, modes, users, otherUsers, keptGroups } = order;
  const ownership = { owner, group, modes, users, otherUsers, keptGroups };
  const { differences } = await tree.walk({ ...ownership, task: "check", only: paths }, desired, {});
  const found = differences.map(({ path, have: { uid, gid, mode } }): Leftover => {
    return [escapeName(path), swapped(uid, plan.through?.owner), swapped(gid, plan.through?.group), mode];
  });
  return found.filter(([path]) => path !== ".");
}

/** A leftover that has another mode or other IDs by now is a pod's own work. Our own chown does not count. */
export async function stillLeft(subject: Subject, order: Order, leftovers: Leftover[]): Promise<Buffer[]> {
  const { through } = subject.plan;
  const recorded = new Map(leftovers.map((leftover) => [leftover[0], leftover]));
  const isAsLeft = ([path, uid, gid, mode]: Leftover): boolean => {
    const [, oldUid, oldGid, oldMode] = recorded.get(path) ?? [];
    const hasOwner = uid === oldUid || swapped(uid, through?.owner) === order.owner;
    return mode === oldMode && hasOwner && (gid === oldGid || swapped(gid, through?.group) === order.group);
  };
  const now = await leftoversAmong(subject, order, [...recorded.keys()].map(unescapeName));
  return now.filter(isAsLeft).map(([path]) => unescapeName(path));
}

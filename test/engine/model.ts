// kubelet's and the runtimes' rules, written apart from the engine and as plainly as possible.

/** Stored spellings, each with the canonical label that it means. */
export const spellings = new Map([
  ["u:r:t:s0\0", "u:r:t:s0"],
  ["u:r:t:s0", "u:r:t:s0"],
  ["u:r:t:s0:c5,c9\0", "u:r:t:s0:c5,c9"],
  ["u:r:t:s0:c9,c5", "u:r:t:s0:c5,c9"],
  ["u:r:t:s0:c1.c3\0", "u:r:t:s0:c1.c3"],
  ["u:r:t:s0:c3,c1,c2\0", "u:r:t:s0:c1.c3"],
  ["u:r:other_t:s0:c5,c9\0", "u:r:other_t:s0:c5,c9"],
]);

const excluded = (path, wishes) =>
  wishes.rootOnly ? path !== "." : wishes.exclude?.some((out) => path === out || path.startsWith(`${out}/`));

function addedBits(type, { group, modes = group === undefined ? "keep" : "kubelet" }) {
  if (modes === "keep" || type === "l") return 0;
  if (modes === "kubelet") return type === "d" ? 0o2770 : 0o660;
  return type === "d" ? 0o2550 : 0o440;
}

function withOwnership(entry, wishes) {
  const { owner: uid = entry.uid, group: gid = entry.gid } = wishes;
  const kept = uid !== entry.uid && entry.type !== "d" ? entry.mode & ~0o6000 : entry.mode;
  return { ...entry, uid, gid, mode: kept | addedBits(entry.type, wishes) };
}

function withLabel(entry, wishes) {
  const asked = spellings.get(wishes.label) ?? spellings.get(`${wishes.label}\0`);
  const wanted = wishes.shared ? asked.replace(/:s0.*/, ":s0") : asked;
  return spellings.get(entry.label) === wanted ? entry : { ...entry, label: `${wanted}\0` };
}

export const stateOf = ({ type, uid, gid, mode, label }) => ({
  type,
  uid,
  gid,
  mode: mode.toString(8),
  label,
});
const same = (one, other) => JSON.stringify(stateOf(one)) === JSON.stringify(stateOf(other));

/** From a snapshot and wishes: each part's action, the inodes to write, and those that rule out a write. */
export function predict(before, wishes) {
  const root = before.get(".");
  const decide = (change) =>
    wishes.policy !== "always" && same(change(root, wishes), root)
      ? { action: "skipped", reason: "root-matches" }
      : { action: "applied" };
  const parts = {};
  if (wishes.group !== undefined || wishes.owner !== undefined) parts.ownership = decide(withOwnership);
  if (wishes.label) {
    parts.label =
      wishes.processType === "spc_t" ? { action: "skipped", reason: "super-privileged" } : decide(withLabel);
  }

  const written = new Map();
  const blocked = new Set();
  const visited = [...before].filter(([path]) => !excluded(path, wishes));
  for (const [, entry] of visited) {
    let wanted = entry;
    if (parts.ownership?.action === "applied") wanted = withOwnership(wanted, wishes);
    if (parts.label?.action === "applied") wanted = withLabel(wanted, wishes);
    if (same(wanted, entry)) continue;
    const hasExcludedName = [...before].some(
      ([path, { inode }]) => inode === entry.inode && excluded(path, wishes),
    );
    if (hasExcludedName && !wishes.allowOutsideLinks) blocked.add(entry.inode);
    else written.set(entry.inode, wanted);
  }
  if (blocked.size > 0) written.delete(root.inode);

  const walks = Object.values(parts).some((part) => part.action === "applied");
  return {
    parts,
    written,
    blocked,
    names: visited.length,
    state: blocked.size > 0 ? "failed" : walks ? "done" : "skipped",
  };
}

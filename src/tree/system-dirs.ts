import { lstatSync, readlinkSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { isAtOrBelow, namesOf } from "../util/paths.ts";
import type { Mount } from "./mountinfo.ts";
import type { Root } from "./root.ts";

type Reach = "itself" | "children" | "everything";
type Rule = readonly [directory: string, reach: Reach];

const rulesFor = (reach: Reach, directories: string): Rule[] =>
  directories.split(" ").map((directory) => [directory, reach]);

const rules: Rule[] = [
  ...rulesFor(
    "itself",
    "/ /bin /dev /home /lib /lib64 /opt /root /run /sbin /srv /tmp /var /var/lib /var/log",
  ),
  ...rulesFor("children", "/usr /var/lib/kubelet"),
  ...rulesFor("everything", "/boot /etc /proc /sys"),
];

/** For a kubelet whose root is not the usual one. It holds until the process ends. */
export function protectKubeletDir(directory: string): void {
  rules.push([Buffer.from(directory).toString("latin1"), "children"]);
}

const kernelFilesystems = new Set(["proc", "sysfs", "cgroup", "cgroup2", "selinuxfs", "debugfs"]);

/** Follows symlinks without looking at any mount point, which might be a dead mount. */
function resolveLinks(path: string, mountPoints: ReadonlySet<string>, hops = 0): string {
  return namesOf(path).reduce((parent, name) => {
    const here = resolve(parent, name);
    const bytes = Buffer.from(here, "latin1");
    if (hops > 8 || mountPoints.has(here)) return here;
    try {
      if (!lstatSync(bytes, { throwIfNoEntry: false })?.isSymbolicLink()) return here;
      return resolveLinks(resolve(parent, readlinkSync(bytes, "latin1")), mountPoints, hops + 1);
    } catch {
      return here;
    }
  }, "/");
}

const rulesByMounts = new WeakMap<readonly Mount[], Rule[]>();

/** The rules, and the same for wherever this node has moved those directories, as with /home → /var/home. */
function rulesOfNode(mounts: readonly Mount[]): Rule[] {
  let found = rulesByMounts.get(mounts);
  if (!found) {
    const mountPoints = new Set(mounts.map((mount) => mount.mountPoint));
    found = rules.flatMap(([directory, reach]): Rule[] =>
      [...new Set([directory, resolveLinks(directory, mountPoints)])].map((path) => [path, reach]),
    );
    rulesByMounts.set(mounts, found);
  }
  return found;
}

/** `path` is bytes, and holds no symlink. */
export function isSystemDirectory(path: string, mounts: readonly Mount[]): boolean {
  const parent = dirname(path);
  return rulesOfNode(mounts).some(([directory, reach]) =>
    reach === "everything"
      ? isAtOrBelow(path, directory)
      : path === directory || (reach === "children" && parent === directory),
  );
}

export function refuseSystemDirectory(root: Root): void {
  const { mounts } = root;
  const realPath = root.facts.realPath.toString("latin1");
  const spellings = [realPath, ...root.spellings, Buffer.from(root.path).toString("latin1")];
  const system = kernelFilesystems.has(root.mount.fsType)
    ? realPath
    : spellings.find((path) => isSystemDirectory(path, mounts));
  if (system === undefined) return;
  const name = quote(Buffer.from(system, "latin1"));
  const subject = name === quote(root.path) ? name : `${quote(root.path)} is ${name}, which`;
  throw new Refusal("forbidden-path", `${subject} is a system directory`, {
    remedy: "name a volume's own directory",
  });
}

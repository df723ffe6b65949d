import { dirname } from "node:path";
import { mountTable } from "../native/mounts.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import { bytesOf, defaultKubeletDir, isAtOrBelow } from "../util/paths.ts";

type Reach = "itself" | "children" | "everything";
type Rule = readonly [directory: string, reach: Reach];

const rulesFor = (reach: Reach, directories: string): Rule[] =>
  directories.split(" ").map((directory) => [directory, reach]);

const rules: Rule[] = [
  ...rulesFor(
    "itself",
    "/ /bin /dev /home /lib /lib64 /opt /root /run /sbin /srv /tmp /var /var/lib /var/log",
  ),
  ...rulesFor("children", `/usr ${defaultKubeletDir}`),
  ...rulesFor("everything", "/boot /etc /proc /sys"),
];

const kernelFilesystems = new Set(["proc", "sysfs", "cgroup", "cgroup2", "selinuxfs", "debugfs"]);

/** As bytes: the rules, and the same for wherever this node has moved those directories, as with /var/home. */
let rulesOfNode: Rule[] = [];
let locatedAt = Number.NEGATIVE_INFINITY;

/** For a kubelet whose root is not the usual one. It holds until the process ends. */
export function protectKubeletDir(directory: string): void {
  if (!rules.some(([known, reach]) => known === directory && reach === "children")) {
    rules.push([directory, "children"]);
    locatedAt = Number.NEGATIVE_INFINITY;
  }
}

/** Follows the system directories' symlinks, unless that was done within the last `maxAgeMs`. */
export async function locateSystemDirectories(maxAgeMs = 0): Promise<void> {
  // The first use of `performance` loads ten modules, and every skip passes here.
  const now = process.uptime() * 1000;
  if (now - locatedAt < maxAgeMs) return;
  const asked = [...rules];
  const real = await mountTable().resolveLinks(asked.map(([directory]) => directory));
  if (asked.length < rules.length) return locateSystemDirectories();
  rulesOfNode = asked.flatMap(([directory, reach], at) => {
    const spelt = Buffer.from(directory);
    const paths = new Set([spelt, real[at] ?? spelt].map((path) => path.toString("latin1")));
    return [...paths].map((path): Rule => [path, reach]);
  });
  locatedAt = now;
}

/** `path` is bytes, holds no symlink, and comes from an open root. */
export function isSystemDirectory(path: string): boolean {
  const parent = dirname(path);
  return rulesOfNode.some(([directory, reach]) =>
    reach === "everything"
      ? isAtOrBelow(path, directory)
      : path === directory || (reach === "children" && parent === directory),
  );
}

/** As much of an open root as is needed to judge it. */
interface Place {
  path: string;
  facts: { realPath: Buffer };
  spellings: string[];
  mount: { fsType: string };
}

export function refuseSystemDirectory(root: Place): void {
  const realPath = root.facts.realPath.toString("latin1");
  const spellings = [realPath, ...root.spellings, Buffer.from(root.path).toString("latin1")];
  const system = kernelFilesystems.has(root.mount.fsType) ? realPath : spellings.find(isSystemDirectory);
  if (system === undefined) return;
  const name = quote(bytesOf(system));
  const subject = name === quote(root.path) ? name : `${quote(root.path)} is ${name}, which`;
  throw new Refusal("forbidden-path", `${subject} is a system directory`, {
    remedy: "name a volume's own directory",
  });
}

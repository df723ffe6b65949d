import { spawnSync } from "node:child_process";
import { existsSync, realpathSync } from "node:fs";
import { join } from "node:path";
import { cached } from "./cache.ts";

const recipe = (name: string) => join(import.meta.dirname, "recipes", name);
export const inside = (name: string) => join(import.meta.dirname, "inside", name);

export const kernelImage = () => cached("kernel", recipe("kernel.sh"), [inside("init.sh")]);
export const systemdImage = () =>
  cached("systemd", recipe("systemd.sh"), [inside("agent.service"), inside("container.cil")]);

const programs = {
  plain: ["qemu-system-x86_64", "apt-get", "busybox", "cpio", "depmod", "xz", "mkfs.xfs", "mkfs.ext4"],
  systemd: ["mmdebstrap", "setfiles"],
};

function isInstalled(program: string): boolean {
  const directories = [...(process.env.PATH ?? "").split(":"), "/usr/sbin"];
  return directories.some((directory) => existsSync(join(directory, program)));
}

/** Why this machine cannot boot a guest of this kind, or undefined if it can. */
export function whyNoGuest(kind: "plain" | "systemd" = "plain"): string | undefined {
  if (process.arch !== "x64") return "the guest runs this machine's programs, and is x86-64";
  if (realpathSync("/bin") !== "/usr/bin") return "the guest borrows /usr, so /bin must be merged into it";
  if (kind === "systemd" && process.getuid?.() !== 0) return "building the systemd guest needs root";
  const wanted = kind === "systemd" ? [...programs.plain, ...programs.systemd] : programs.plain;
  const missing = wanted.filter((program) => !isInstalled(program));
  if (missing.length > 0) return `the guest needs ${missing.join(", ")} (as root: scripts/setup guest)`;
  if (spawnSync("ldd", ["/usr/bin/busybox"]).status === 0) return "the guest needs busybox-static";
  if (spawnSync("apt-cache", ["show", "linux-image-amd64"]).status !== 0) {
    return "the guest needs Debian's linux-image-amd64 in apt's lists";
  }
  return undefined;
}

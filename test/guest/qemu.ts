import { existsSync, realpathSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { kernelImage, systemdImage } from "./images.ts";

export interface GuestOptions {
  /** `plain` (the default) sees the host's /usr. `systemd` is a Debian of its own, with SELinux enforcing. */
  kind?: "plain" | "systemd";
  /** Blank disks in MiB, as /dev/vda, /dev/vdb and so on. Default: two of 512. */
  disks?: number[];
  memoryMiB?: number;
  cpus?: number;
  /** QEMU's CPU model. The default, qemu64, is the quickest to emulate. */
  cpu?: string;
  /** More host directories, by their path in the guest. They are read-only and must not change meanwhile. */
  mounts?: Record<string, string>;
  /** Kernel modules to load beyond ext4, xfs, quota_v2, fuse, overlay and loop. Plain guests only. */
  modules?: string[];
  /** For example a `-nic`: without one, the guest has no network. */
  qemuArgs?: string[];
  kernelArgs?: string[];
}

export interface Machine {
  qemuArgs: string[];
  /** The first script that the guest runs after each boot. */
  setUp: string;
}

const checkout = join(import.meta.dirname, "../..");
const node = realpathSync(process.execPath);
// Some builds of Node, such as conda-forge's, load their libraries from ../lib.
const nodeLibraries = join(node, "../../lib");
// Without udev, systemd would wait 90 seconds for the console to appear.
const noLogins = ["systemd.mask=getty.target", "systemd.mask=serial-getty@ttyS0.service"];
const escapeCommas = (path: string) => path.replaceAll(",", ",,");
export const quote = (text: string) => `'${text.replaceAll("'", `'\\''`)}'`;

function exported(tag: string, path: string, access: "ro" | "rw"): string[] {
  const readOnly = access === "ro" ? ",readonly=on" : "";
  const options = `mount_tag=${tag},security_model=none,multidevs=remap${readOnly}`;
  return ["-virtfs", `local,path=${escapeCommas(path)},${options}`];
}

// Killing QEMU loses the guest's memory but no write that it has issued, so the host need not sync.
const drive = (file: string, extra = "") => [
  "-drive",
  `file=${escapeCommas(file)},format=raw,if=virtio,cache=unsafe${extra}`,
];

const command = (name: string, line: string) =>
  `printf '#!/bin/sh\\nexec %s "$@"\\n' ${quote(line)} > /run/guest-bin/${name}; chmod 755 /run/guest-bin/${name}`;

export async function describeMachine(
  options: GuestOptions,
  files: { share: string; console: string; disks: string[] },
): Promise<Machine> {
  const systemd = options.kind === "systemd";
  const [kernel, rootImage] = await Promise.all([kernelImage(), systemd ? systemdImage() : undefined]);
  const mounts = Object.entries({
    "/volready": checkout,
    "/host-node/bin": dirname(node),
    ...(existsSync(nodeLibraries) ? { "/host-node/lib": nodeLibraries } : {}),
    ...(systemd ? {} : { "/kernel": join(kernel, "kernel") }),
    ...options.mounts,
  });
  const rootDisk = `/dev/vd${String.fromCharCode("a".charCodeAt(0) + files.disks.length)}`;
  const kernelArgs = [
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests",
    // The timer check fails when the host is busy.
    "no_timer_check",
    ...(systemd ? ["security=selinux", `root_disk=${rootDisk}`, ...noLogins] : []),
    ...(options.kernelArgs ?? []),
  ];
  const label = systemd ? ",context=system_u:object_r:bin_t:s0" : "";
  const mountOptions = `trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose${label}`;

  return {
    qemuArgs: [
      ...["-accel", "tcg", "-nodefaults", "-display", "none", "-no-reboot"],
      ...["-m", `${options.memoryMiB ?? 1024}`, "-smp", `${options.cpus ?? 1}`],
      ...["-cpu", options.cpu ?? "qemu64", "-serial", `file:${files.console}`],
      ...["-kernel", join(kernel, "vmlinux"), "-initrd", join(kernel, "initrd")],
      ...["-append", kernelArgs.join(" ")],
      ...["-chardev", "stdio,id=agent,signal=off", "-device", "virtio-serial-pci"],
      ...["-device", "virtserialport,chardev=agent", "-device", "virtio-rng-pci"],
      ...exported("share", files.share, "rw"),
      ...mounts.flatMap(([, hostPath], index) => exported(`mount${index}`, hostPath, "ro")),
      ...files.disks.flatMap((disk) => drive(disk)),
      ...(rootImage ? drive(join(rootImage, "root.img"), ",snapshot=on") : exported("usr", "/usr", "ro")),
      ...(options.qemuArgs ?? []),
    ],
    setUp: [
      ...mounts.map(
        ([path], index) =>
          `mkdir -p ${quote(path)}; mount -t 9p -o ${mountOptions} mount${index} ${quote(path)}`,
      ),
      "mkdir /run/guest-bin",
      `ln -s ${quote(`/host-node/bin/${basename(node)}`)} /run/guest-bin/node`,
      // The systemd guest gets its volready from the package under test.
      ...(systemd
        ? []
        : [
            command("volready", "/run/guest-bin/node /volready/dist/cli.cjs"),
            command("modprobe", "/usr/sbin/modprobe -d /kernel"),
            "echo /run/guest-bin/modprobe > /proc/sys/kernel/modprobe",
            ...(options.modules ?? []).map((name) => `modprobe ${name}`),
          ]),
    ].join("\n"),
  };
}

import { release } from "node:os";
import { hasCapability } from "../../platform/host/capabilities.ts";
import { selinuxState } from "../../platform/host/selinux.ts";
import { isSupportedKernel } from "../../platform/native/addon.ts";
import { type KernelFeatures, kernelFeatures } from "../../platform/native/service.ts";
import { messageOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { type Finding, fail, fine, note, warn } from "./finding.ts";

/** Each capability with what needs it. */
const capabilities = [
  ["CAP_CHOWN", "changing owners and groups"],
  ["CAP_DAC_OVERRIDE", "entering private directories"],
  ["CAP_FOWNER", "changing others' modes and labels"],
  ["CAP_FSETID", "setting setgid"],
  ["CAP_SYS_ADMIN", "the mark on the root, and quotas"],
  ["CAP_LEASE", "restoring set-ID bits on files that others may write"],
] as const;

export const examineNode = (): Finding[] => [kernel(), ...systemCalls(), privileges(), selinux()];

function kernel(): Finding {
  if (isSupportedKernel(release())) return fine("kernel", `Linux ${release()}`);
  return fail("kernel", `Linux ${release()} is too old`, "upgrade to Linux 5.8 or later");
}

function systemCalls(): Finding[] {
  let has: KernelFeatures;
  try {
    has = kernelFeatures();
  } catch (error) {
    return [
      fail(
        "addon",
        escapeName(messageOf(error)),
        "install the package for this architecture, or run npm rebuild",
      ),
    ];
  }
  const allow = (call: string, since = "5.8"): string =>
    `use Linux ${since} or later, and allow ${call} in any seccomp filter`;
  return [
    has.statxMountId
      ? fine("statx", "reports mount IDs")
      : fail("statx", "reports no mount IDs, so mounts inside a volume cannot be told apart", allow("statx")),
    has.openat2 ? fine("openat2", "available") : warn("openat2", "not available", allow("openat2")),
    has.fchmodat2
      ? fine("fchmodat2", "available")
      : note(
          "fchmodat2",
          "not available; modes are set by a slower route that is as safe",
          "Linux 6.6 has it",
        ),
    has.quotactlFd
      ? fine("quotactl_fd", "available")
      : note(
          "quotactl_fd",
          "not available, so quotas are unsupported: no limit can be set, and directories are measured by walks",
          `${allow("quotactl_fd", "5.14")}; CRI-O's default one forbids it before 1.31`,
        ),
  ];
}

function privileges(): Finding {
  const missing = capabilities.filter(([name]) => !hasCapability(name));
  const who = `uid ${process.geteuid?.()}`;
  if (missing.length === 0) return fine("privileges", `${who}, with every capability that volready uses`);
  return warn(
    "privileges",
    `${who} lacks ${missing.map(([name, use]) => `${name} (${use})`).join(", ")}`,
    "run as root, or ask the daemon with --socket; your own files need neither",
  );
}

function selinux(): Finding {
  switch (selinuxState()) {
    case "enforcing":
      return fine("selinux", "enforcing");
    case "permissive":
      return note("selinux", "permissive: labels are written, and deny nothing", "setenforce 1");
    default:
      return note(
        "selinux",
        "off or out of sight: labels are written, but not checked against a policy",
        "nothing, unless the node uses SELinux; then make /sys/fs/selinux visible to volready",
      );
  }
}

// What the planner is given and what it returns. All of it is plain data.
import type { PodAccess } from "../../platform/kubernetes/pod-users.ts";
import type { StateOrder } from "../../platform/native/engine.ts";
import type { IdMapping, SkipReason, WhyNotFaster } from "../../platform/schema/results.ts";
import type { DesiredState } from "./desired.ts";
import type { Leftover, Mark, MarkPart, Users } from "./mark-format.ts";
import type { Served } from "./served.ts";

/** A tree as one mount shows it, read from its root alone. */
export interface Observed {
  /** In milliseconds since 1970. */
  now: number;
  root: {
    uid: number;
    gid: number;
    mode: number;
    isDirectory: boolean;
    label?: string;
    hasNamedAcl?: boolean;
  };
  mount: {
    /** `block` is XFS, ext4 or btrfs. */
    storage: "block" | "nfs" | "other";
    /** The root is a mount point, with no other mount below it. */
    isReplaceable: boolean;
    isReadOnly?: boolean;
    isMapped?: boolean;
    /** The label that `context=` gives every file. */
    context?: string;
    takesLabels?: boolean;
    /** kubelet has the runtime relabel such a mount. */
    hasSeclabel?: boolean;
    takesContext?: boolean;
  };
  /** The root's own, from each place that holds one. */
  marks: Mark[];
  marksAbove: Mark[];
  lastMapping?: IdMapping;
  /** Read only under `modes: needed`. */
  served?: Served;
  /** The pods' targets at which this root is mounted, as `podMountOf` names them. */
  podMounts: string[];
  /** Read only for a pod that can use no mapping: the node's targets that have none. */
  unmappedPodMounts?: string[];
  /** Who owns nearly all of a sample of the tree, or null if nobody does. Absent until a plan asks for it. */
  usualOwner?: number | null;
}

/** What a mount shows in place of what is on disk, as far as volready has set it. */
export interface View {
  mapping?: IdMapping;
  context?: string;
  /** Set while the context is being changed, since a crash may leave either. */
  formerContext?: string;
}

export type ViewChange = "context" | "mapping";

/** The fast starts that a pod may get, and what it needs of its mount. */
export interface PodStart {
  backgroundAfterSeconds?: number;
  idmap: "off" | "group" | "group-and-owner";
  /** The setting, also for a pod that sets no group, since it may have to finish another pod's. */
  modes?: DesiredState["modes"];
  /** This process cannot map mounts at all. */
  idmapUnavailable?: boolean;
  /** The user on which the containers that mount the volume agree. */
  runAsUser?: number;
  /** The runtime maps such a pod's volumes itself, and a mount cannot be mapped twice. */
  inUserNamespace?: boolean;
  /** The context that the mount is to carry. `any` leaves it as it is, and without one ours is taken away. */
  context?: string;
  /** It is confined and names no SELinux level, so the runtime gives it a new one, and relabels every file. */
  getsNewLevel?: boolean;
  /** The pod's subPaths, whose labels a runtime tests in place of the root's. */
  subPaths?: string[];
  /** The driver does not stage, and no second pod can come, so the target stands in for a stage. */
  isOnlyTarget?: boolean;
}

export interface Pod {
  /** `NAMESPACE/NAME`, for messages. */
  name?: string;
  /** Its fsGroup, if kubelet would set that. `unknown` is for a pod that is known only by its mount. */
  group?: number | "unknown";
  /** Those who may change the tree on its behalf: none for a read-only mount. */
  users: Users;
  /** The label that it gives the files. `new` is for a level that the runtime makes up. */
  label?: string;
  /** Who its containers are. Absent where the pod could not be read. */
  access?: PodAccess;
  /** When it was allowed to start. Absent while it waits, and 0 if that is not known. */
  since?: number;
  /** It started before its walk had ended, and that walk has not ended yet. */
  isAhead?: boolean;
  /** Set where its target is mapped or has a view of its own: the group that this shows at the root. */
  ownView?: number;
  /** Its target is known to have no ID mapping. */
  isUnmapped?: boolean;
  /** kubelet gives this volume no group, as with a hostPath, so the pod may run on it as it found it. */
  kubeletNeverWalks?: boolean;
}

export interface Pods {
  /**
   * `request`: the CLI, the library, the API or the hook asks. `stage`: the view is to be set, and nothing walked.
   * `start`: pods wait. `republish`: kubelet asks again for a running pod. `resume`: a sweep is taken up again.
   * `missed`: kubelet has served the pod, and only the root's xattrs are brought up to date.
   */
  occasion: "request" | "stage" | "start" | "republish" | "resume" | "missed";
  /** Those for whom the plan is made. */
  served: Pod[];
  /** All others that have the volume on this node. */
  others: Pod[];
  start?: PodStart;
  /** The view of the mount that was observed. */
  view?: View;
  /** The changes of view that were tried for these pods, and failed. */
  failed?: ViewChange[];
}

/** Why a part is walked, the gravest first. */
export const walkReasons = [
  "interrupted",
  "root-differs",
  "policy-always",
  "other-group-served",
  "sweep-unfinished",
  "leftovers",
] as const satisfies WhyNotFaster[];
export type WalkReason = (typeof walkReasons)[number];

export type Decision = "walk" | SkipReason;

/** A part that was not asked for is absent. */
export interface Decisions {
  ownership?: Decision;
  label?: Decision;
}

/** What one pass gives each entry. */
export type Order = Omit<StateOrder, "task" | "only">;

/** The part of a walk that sets the owner, group and modes. */
export interface Work {
  /** A pass that must go before `below`. */
  before?: Order;
  below: Walk["passes"][number];
  /** Absent where the root must stay as it is. */
  root?: Order;
  mark: Walk["during"];
  removesSetgid?: boolean;
  /** The last mapping stays on the root until the root has been changed. */
  keepsLastMapping?: boolean;
  served?: Served;
}

/** After each of these but `wait`, the tree is observed and planned again. */
export type ViewStep =
  | { action: "sample-owners"; except?: number }
  /** Makes the mount a plain one, with this context or none. */
  | { action: "remount"; change: ViewChange; context?: string }
  /** `mark` is present for a new mapping, and both must be written to the root. A new group owes a sweep. */
  | { action: "map"; mapping: IdMapping; mark?: Mark; isForced: boolean }
  | { action: "wait"; problem: string };

interface Verdict {
  decisions: Decisions;
  /** The mapping through which the pods see their group. */
  mapping?: IdMapping;
  /** What the pods may be unable to use all the same. */
  note?: string;
}

export interface Skip extends Verdict {
  action: "skip";
  /** Present where the stored mark is out of date. */
  mark?: Mark;
  /** A later pod has had the group on disk. */
  dropsLastMapping?: boolean;
}

export interface Walk extends Verdict {
  action: "walk";
  whyNotFaster: WhyNotFaster;
  whyNotSkipped: WhyNotFaster;
  /** Below the root. A pass with `leftovers` visits only those that are still as they were left. */
  passes: (Order & { leftovers?: Leftover[] })[];
  /** The mapping of the mount that is walked. */
  through?: IdMapping;
  /** For the root, after the passes. */
  rootOrder: Order;
  /** The parts of the mark that a complete walk clears. */
  parts: MarkPart[];
  /** The mark as it is now. */
  mark: Mark;
  /** What the mark says from the first write on. A `pods` with no `since` gets the time of that write. */
  during: Omit<Mark, "pods"> & { pods?: { since?: number; users?: Users } };
  /** Those who may change the tree once the pods have started, or have done so since the walk was due. */
  users: Users;
  /** The walk spares entries that `mark` owes, so that mark stays for the next start. */
  staysDue: boolean;
  /** Write the mark before the first listing, rather than before the first write. */
  marksFirst: boolean;
  dropsSetgid: boolean;
  /** An entry whose group cannot be set keeps its mode, even under best effort. */
  isGroupFirst: boolean;
  /** The pods wait for as long as a part of the tree cannot be read, as they would under kubelet. */
  waitsForListing: boolean;
  /** What the mark names as the root's group on disk, once the root has been changed. */
  groupAfter?: number;
  /** Try the change of group on the root first, since the storage may refuse or ignore every one. */
  probesGroup: boolean;
  /** What to put on record once every entry has been seen. */
  served?: Served;
  /** Present where the root's last mapping must be replaced or removed. */
  lastMapping?: { replacement?: IdMapping; when: "first" | "last" };
  /** Present where pods may start before the walk ends: how long after they began to wait. */
  headStartMs?: number;
  /** The mode bits that the root must get before that. */
  rootBits: number;
}

export type Plan = ViewStep | Skip | Walk;

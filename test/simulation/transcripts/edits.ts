// Pods that differ from the usual one, which has one container and one claim. Each is given to `Rig.pod`.
const container = (name: string, securityContext: object, mount: object = {}) => ({
  name,
  securityContext,
  volumeMounts: [{ name: "data", ...mount }],
});

const edit = (about: string, change: (spec) => unknown) => ({ about, edit: ({ spec }) => change(spec) });

export const withVolume = (about: string, source: object) =>
  edit(about, (spec) => spec.volumes.splice(0, 1, { name: "data", ...source }));

export const withSubPaths = (...subPaths: string[]) =>
  edit(`subPaths ${subPaths}`, (spec) => {
    spec.containers[0].volumeMounts = subPaths.map((subPath) => ({ name: "data", subPath }));
  });

export const withSecondContainer = (about: string, securityContext: object, mount?: object) =>
  edit(`a second container ${about}`, (spec) =>
    spec.containers.push(container("second", securityContext, mount)),
  );

export const inline = edit("an inline volume", (spec) => {
  spec.volumes = [{ name: "pv", csi: { driver: "any" } }];
  spec.containers[0].volumeMounts[0].name = "pv";
});

export const besideInline = edit("an inline volume beside the claim", (spec) =>
  spec.volumes.push({ name: "other", csi: { driver: "any" } }),
);

export const inlineBesideClaim = edit("an inline volume that is published, and a claim", (spec) =>
  spec.volumes.push({ name: "pv", csi: { driver: "any" } }),
);

export const twoClaims = edit("two claims", (spec) => {
  spec.volumes.unshift({ name: "other", persistentVolumeClaim: { claimName: "other" } });
  spec.containers.push(container("second", { runAsUser: 5 }, { name: "other" }));
});

export const claimTwice = edit("its claim a second time, read-only", (spec) =>
  spec.volumes.push({ name: "again", persistentVolumeClaim: { claimName: "claim", readOnly: true } }),
);

export const privileged = edit("privileged", (spec) => {
  spec.containers[0].securityContext = { privileged: true };
});

export const recursive = edit("seLinuxChangePolicy Recursive", (spec) => {
  spec.securityContext.seLinuxChangePolicy = "Recursive";
});

export const noVolumes = edit("no volumes", (spec) => delete spec.volumes);
export const noSecurityContext = edit("no securityContext", (spec) => delete spec.securityContext);
export const unmounted = edit(
  "no container mounts the volume",
  (spec) => delete spec.containers[0].volumeMounts,
);

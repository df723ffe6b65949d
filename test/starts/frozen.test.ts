// fsfreeze, as a backup runs it, blocks every write. kubelet's skip writes nothing, so its pod still starts.
import { expect, it } from "vitest";
import { startNode } from "../promise/node.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";

describeWith([disk("ext4"), program("fsfreeze", "openssl")], "a skip on a frozen filesystem", () => {
  const scratch = useScratch();

  it.each(["another", "same"])("starts its pod while a walk is stuck on %s volume", async (volume) => {
    const filesystem = mountDisk(scratch(), "ext4", { megabytes: 16 });
    shell(
      filesystem,
      "mkdir -m 2775 same another; chgrp 2000 same another; touch same/stray; chgrp 7 same/stray",
    );
    const node = await startNode(scratch());
    const stuck = node.schedule(`${filesystem}/same`, { user: 1000, fsGroup: 2000 });
    const pod = node.schedule(`${filesystem}/${volume}`, {
      user: 1001,
      fsGroup: 2000,
      policy: "OnRootMismatch",
    });

    run("fsfreeze", "--freeze", filesystem);
    try {
      await until("the walk has found its entry", async () =>
        (await stuck.publish(1000)).details.includes("1 entries scanned"),
      );
      await pod.start();
    } finally {
      run("fsfreeze", "--unfreeze", filesystem);
    }
    await stuck.start();
    expect(notPreparedFor(stuck.target, 2000)).toEqual([]);
  });
});

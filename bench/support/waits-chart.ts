// Draws a pod's wait against its volume's file count. Both axes are logarithmic.
import type { Wait } from "../engine/report.ts";

const [width, height, left, right, top, bottom] = [900, 400, 70, 670, 70, 345];
const series = {
  kubelet: { name: "kubelet", colour: "#c2410c" },
  volready: { name: "volready", colour: "#1f6feb" },
};
const names: Record<string, string> = { xfs: "XFS", ext4: "ext4" };
const labelHeight = 17;

/** The powers of ten that span some values, and where a value falls between two coordinates. */
function axis(values: number[], from: number, to: number) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.log10(Math.max(...values));
  const ticks = Array.from({ length: Math.floor(high) - low + 1 }, (_, step) => 10 ** (low + step));
  const place = (value: number) =>
    Math.round(from + ((Math.log10(value) - low) / (high - low)) * (to - from));
  return { ticks, place };
}

const text = (x: number, y: number, words: string, attributes = ""): string =>
  `<text x="${x}" y="${y}" ${attributes}>${words}</text>`;
const seconds = (value: number): string => `${Number(value.toPrecision(2))} s`;

export function drawWaits(waits: Wait[]): string {
  const x = axis(
    waits.map(({ files }) => files),
    left,
    right,
  );
  const y = axis(
    waits.flatMap(({ kubelet, volready }) => [kubelet, volready]),
    bottom,
    top,
  );
  const grid = [
    ...x.ticks.map(
      (files) =>
        `<path d="M${x.place(files)} ${top}V${bottom}" stroke="#e2e2e2"/>` +
        text(x.place(files), bottom + 18, files.toLocaleString("en"), 'text-anchor="middle"'),
    ),
    ...y.ticks.map(
      (wait) =>
        `<path d="M${left} ${y.place(wait)}H${right}" stroke="#e2e2e2"/>` +
        text(left - 8, y.place(wait) + 4, seconds(wait), 'text-anchor="end"'),
    ),
  ];

  const filesystems = [...new Set(waits.map(({ filesystem }) => filesystem))];
  const lines = (["kubelet", "volready"] as const)
    .flatMap((who) =>
      filesystems.map((filesystem, index) => {
        const own = waits.filter((wait) => wait.filesystem === filesystem);
        const points = own.map((wait) => [x.place(wait.files), y.place(wait[who])]);
        return {
          ...series[who],
          filesystem,
          dashes: index ? "6 4" : "none",
          points,
          last: own.at(-1)?.[who] ?? 0,
        };
      }),
    )
    .sort((one, other) => other.last - one.last);
  let labelAt = 0;
  const drawn = lines.map(({ name, colour, filesystem, dashes, points, last }) => {
    labelAt = Math.max(labelAt + labelHeight, y.place(last) + 4);
    return (
      `<polyline points="${points.join(" ")}" fill="none" stroke="${colour}" stroke-width="2.5" stroke-dasharray="${dashes}"/>` +
      points.map(([cx, cy]) => `<circle cx="${cx}" cy="${cy}" r="3.5" fill="${colour}"/>`).join("") +
      text(
        right + 12,
        labelAt,
        `${name}, ${names[filesystem]}: ${seconds(last)}`,
        `fill="${colour}" font-weight="bold"`,
      )
    );
  });

  const title = "How long a pod waits for its volume";
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13">`,
    `<title>${title}</title>`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    text(16, 28, title, 'font-size="16" font-weight="bold"'),
    text(
      16,
      48,
      "The slower of a restart and a change of group, on a cold disk with 1 ms for each I/O",
      'fill="#555"',
    ),
    ...grid,
    text((left + right) / 2, height - 14, "files in the volume", 'text-anchor="middle" fill="#555"'),
    ...drawn,
    "</svg>\n",
  ].join("\n");
}

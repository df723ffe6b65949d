// Draws the ratios on capped disks and NFS as bars on a logarithmic scale, either side of "as fast as the peer".
import { remoteServer } from "./nfs.ts";
import type { Row } from "./report.ts";

const [width, labelWidth, top, groupHeight, barHeight] = [900, 460, 56, 34, 12];
const colours: Record<string, string> = {
  xfs: "#1f6feb",
  ext4: "#d4730b",
  nfs3: "#1a7f37",
  "nfs4.2": "#8250df",
};
const ticks = [0.5, 1, 2, 4, 8, 16, 32, 64, 128];

const xOf = (ratio: number): number =>
  Math.round(labelWidth + ((Math.log2(ratio) + 1) / (ticks.length - 1)) * (width - labelWidth - 50));
const text = (x: number, y: number, words: string, attributes = ""): string =>
  `<text x="${x}" y="${y}" ${attributes}>${words.replaceAll("&", "&amp;").replaceAll("<", "&lt;")}</text>`;
const titleOf = ({ work, peer }: Row): string => `${work} · ${peer}`;

function bar({ ratio, filesystem }: Row, y: number): string {
  const [left, right] = [xOf(Math.min(1, ratio)), xOf(Math.max(1, ratio))];
  const figure = text(right + 4, y + 10, `${ratio.toFixed(ratio < 10 ? 1 : 0)}×`, 'font-size="11"');
  return `<rect x="${left}" y="${y}" width="${right - left}" height="${barHeight}" fill="${colours[filesystem]}"/>${figure}`;
}

const isDrawn = ({ work, peer }: Row): boolean =>
  (work.includes("IOPS") || work.startsWith(remoteServer)) && !peer.startsWith("--threads");

export function drawChart(all: Row[]): string {
  const rows = all.filter(isDrawn);
  const titles = [...new Set(rows.map(titleOf))];
  const bottom = top + titles.length * groupHeight;
  const grid = ticks.map(
    (tick) =>
      `<path d="M${xOf(tick)} ${top - 6}V${bottom}" stroke="${tick === 1 ? "#333" : "#e2e2e2"}"/>` +
      text(xOf(tick), bottom + 16, `${tick}×`, 'text-anchor="middle"'),
  );
  const groups = titles.map((title, index) => {
    const y = top + index * groupHeight;
    const bars = rows
      .filter((row) => titleOf(row) === title)
      .map((row, at) => bar(row, y + at * (barHeight + 1)));
    return text(labelWidth - 10, y + 17, title, 'text-anchor="end"') + bars.join("");
  });
  const legend = [...new Set(rows.map((row) => row.filesystem))].map((name, at, names) =>
    text(width - 10 - (names.length - at) * 64, 28, `■ ${name}`, `fill="${colours[name]}"`),
  );
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${width} ${bottom + 28}" font-family="sans-serif" font-size="13">`,
    "<title>How many times faster volready is than each peer</title>",
    '<rect width="100%" height="100%" fill="#fff"/>',
    text(16, 28, "How many times faster volready is than each peer", 'font-size="16" font-weight="bold"'),
    ...legend,
    ...grid,
    ...groups,
    "</svg>\n",
  ].join("\n");
}

package report

import (
	"errors"
	"math"
	"path/filepath"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"

	"github.com/rsock-go/rnet/bench/internal/stats"
)

// A chart plots the workloads that have a size and one headline unit.
type chart struct {
	file, title string
	headline    stats.Unit
	y           func(median float64, size int) float64
	label       func(y float64) string
}

var charts = []chart{
	{
		"latency.svg", "Mean round trip", stats.TimePerOp,
		func(ns float64, _ int) float64 { return ns },
		formatTime,
	},
	{
		"throughput.svg", "Confirmed throughput", stats.Rate,
		func(rate float64, size int) float64 { return rate * float64(size) },
		func(y float64) string { return formatValue(stats.Throughput, y) },
	},
}

// Plot writes latency.svg and throughput.svg, each if there are results for it.
// The folder must exist.
func Plot(dir string, blocks []Block) error {
	written := false
	for _, c := range charts {
		names, curves := c.curves(blocks)
		if len(names) == 0 {
			continue
		}
		if err := c.draw(filepath.Join(dir, c.file), names, curves); err != nil {
			return err
		}
		written = true
	}
	if !written {
		return errors.New("nothing to plot: no rtt-SIZE or write-SIZE workload has a result")
	}
	return nil
}

func (c chart) curves(blocks []Block) (names []string, curves map[string]plotter.XYs) {
	curves = map[string]plotter.XYs{}
	bySize := slices.SortedFunc(slices.Values(blocks), func(a, b Block) int { return a.Size - b.Size })
	for _, block := range bySize {
		if block.Size == 0 || block.Headline != c.headline {
			continue
		}
		for _, row := range block.Rows {
			median := row.summary(c.headline).Median
			if median <= 0 {
				continue
			}
			if curves[row.Contender] == nil {
				names = append(names, row.Contender)
			}
			point := plotter.XY{X: float64(block.Size), Y: c.y(median, block.Size)}
			curves[row.Contender] = append(curves[row.Contender], point)
		}
	}
	return names, curves
}

func (c chart) draw(path string, names []string, curves map[string]plotter.XYs) error {
	p := plot.New()
	p.Title.Text, p.X.Label.Text = c.title, "message size"
	p.Legend.Top, p.Legend.Left = true, true
	p.Add(plotter.NewGrid())
	for i, name := range names {
		line, points, err := plotter.NewLinePoints(curves[name])
		if err != nil {
			return err
		}
		line.Color, line.Width = plotutil.DarkColors[i%len(plotutil.DarkColors)], vg.Points(1.5)
		points.Color, points.Shape = line.Color, plotutil.Shape(i)
		p.Add(line, points)
		p.Legend.Add(name, line, points)
	}
	logAxis(&p.X, 4, formatBytes)
	logAxis(&p.Y, 10, c.label)
	return p.Save(22*vg.Centimeter, 12*vg.Centimeter, path)
}

// logAxis widens an axis to whole powers of base, and marks each of them.
func logAxis(axis *plot.Axis, base float64, label func(float64) string) {
	low := math.Floor(math.Log2(axis.Min) / math.Log2(base))
	high := max(math.Ceil(math.Log2(axis.Max)/math.Log2(base)), low+1)
	var ticks plot.ConstantTicks
	for power := low; power <= high; power++ {
		value := math.Pow(base, power)
		ticks = append(ticks, plot.Tick{Value: value, Label: label(value)})
	}
	axis.Min, axis.Max = ticks[0].Value, ticks[len(ticks)-1].Value
	axis.Scale, axis.Tick.Marker = plot.LogScale{}, ticks
}

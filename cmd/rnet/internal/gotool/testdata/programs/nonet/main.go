// Command nonet has no use for a network.
package main

func main() {}

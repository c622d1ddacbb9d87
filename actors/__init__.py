"""The six actors, their pure logic, and the kernel they run on."""
